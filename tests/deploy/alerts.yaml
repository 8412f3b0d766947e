# For `promtool test rules`. Each node is named for what is wrong with it, and "well" must raise nothing.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'up{job="gpu-sharing-agent", node="well"}', values: 1x5 0x3 1x80}
  - {series: 'gpu_sharing_ready{node="well"}', values: 0x8 1x80}
  - {series: 'gpu_sharing_state{node="well", state="blocked"}', values: 0x90}
  - {series: 'gpu_sharing_last_good_seconds{node="well"}', values: 0+60x5 0x80}
  - {series: 'gpu_sharing_gpu_healthy{node="well", gpu="0", uuid="a"}', values: 1x90}
  - {series: 'gpu_sharing_repairs_total{node="well", kind="limits"}', values: 0x5 2x85}
  - {series: 'up{job="another", node="well"}', values: 0x90}
  - {series: 'up{job="gpu-sharing-agent", node="down"}', values: 0x90}
  - {series: 'gpu_sharing_ready{node="unready"}', values: 0x90}
  - {series: 'gpu_sharing_last_good_seconds{node="typo"}', values: 0+60x90}
  - {series: 'gpu_sharing_state{node="typo", state="blocked"}', values: 0x90}
  - {series: 'gpu_sharing_last_good_seconds{node="busy"}', values: 0+60x90}
  - {series: 'gpu_sharing_state{node="busy", state="blocked"}', values: 1x90}
  - {series: 'gpu_sharing_gpu_healthy{node="lost", gpu="1", uuid="b"}', values: 0x90}
  - {series: 'gpu_sharing_repairs_total{node="fought", kind="limits"}', values: 0+1x90}
  promql_expr_test:
  - eval_time: 4m
    expr: ALERTS{alertstate="firing"}
  - eval_time: 20m
    expr: count by (alertname, node) (ALERTS{alertstate="firing"})
    exp_samples:
    - {labels: '{alertname="GpuSharingAgentDown", node="down"}', value: 1}
    - {labels: '{alertname="GpuSharingNotReady", node="unready"}', value: 1}
    - {labels: '{alertname="GpuSharingOnLastGood", node="typo"}', value: 1}
    - {labels: '{alertname="GpuSharingGpuUnhealthy", node="lost"}', value: 1}
    - {labels: '{alertname="GpuSharingRepeatedRepairs", node="fought"}', value: 1}
  - eval_time: 70m
    expr: count by (alertname, node) (ALERTS{alertstate="firing", node=~"busy|well"})
    exp_samples:
    - {labels: '{alertname="GpuSharingBlocked", node="busy"}', value: 1}

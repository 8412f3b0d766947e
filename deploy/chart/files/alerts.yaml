# These expect the labels job="gpu-sharing-agent" and node, which the chart's PodMonitor sets.
groups:
- name: gpu-sharing-agent
  rules:
  - alert: GpuSharingAgentDown
    expr: max by (node) (up{job="gpu-sharing-agent"}) == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The agent on {{ $labels.node }} does not answer.
      description: Running workloads go on, but drift is not repaired. Read the log of its pod.
  - alert: GpuSharingNotReady
    expr: max by (node) (gpu_sharing_ready) == 0
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: No verified profile is in force on {{ $labels.node }}.
      description: Run `agent doctor` in the agent's pod.
  - alert: GpuSharingOnLastGood
    expr: max by (node) (gpu_sharing_last_good_seconds) > 900 unless on (node) gpu_sharing_state{state="blocked"} == 1
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} is on its last good profile, and not on the one requested."
      description: The requested profile is missing, invalid or unfit. `agent status` says which.
  - alert: GpuSharingBlocked
    expr: max by (node) (gpu_sharing_state{state="blocked"}) == 1
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: A change on {{ $labels.node }} is blocked.
      description: "`agent status` names the busy GPUs' pods, or the other owner."
  - alert: GpuSharingGpuUnhealthy
    expr: min by (node, gpu, uuid) (gpu_sharing_gpu_healthy) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: GPU {{ $labels.gpu }} of {{ $labels.node }} is lost or unreadable.
      description: "`agent status` gives the reason; see also `dmesg` on the node."
  - alert: GpuSharingRepeatedRepairs
    expr: max by (node) (increase(gpu_sharing_repairs_total[1h])) > 10
    labels: {severity: warning}
    annotations:
      summary: Something keeps undoing the profile on {{ $labels.node }}.
      description: "`agent history` lists the repairs. Look for a crashing daemon, or another tool that sets modes or limits."

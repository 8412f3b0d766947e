# For kube-prometheus-stack, installed under that name. Not run with it.
monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  labels:
    release: kube-prometheus-stack

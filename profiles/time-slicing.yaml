# Eight pods take turns on each GPU, with no limits: for notebooks and CI, which are idle most of the time.
version: v1
sharing:
  timeSlicing:
    renameByDefault: true             # pods opt in, by asking for nvidia.com/gpu.shared
    failRequestsGreaterThanOne: true  # a second share buys no more time
    resources:
      - name: nvidia.com/gpu
        replicas: 8

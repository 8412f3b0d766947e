# Three profiles. A node takes the one that its label nvidia.com/device-plugin.config names.
config:
  default: whole
  map:
    whole: |
      version: v1
    quarters: |
      version: v1
      sharing:
        mps:
          resources:
          - {name: nvidia.com/gpu, replicas: 4}
    time-sliced: |
      version: v1
      sharing:
        timeSlicing:
          resources:
          - {name: nvidia.com/gpu, replicas: 8}

# One profile for every node: MPS on L4s, time-slicing on T4s, and any other GPU whole.
# An entry whose product a node lacks is skipped there.
version: v1
sharing:
  mps:
    resources:
      - name: nvidia.com/gpu
        product: "*L4"
        rename: gpu-l4
        replicas: 4
        memory: 5Gi
  timeSlicing:
    resources:
      - name: nvidia.com/gpu
        product: "*T4"
        rename: gpu-t4
        replicas: 8

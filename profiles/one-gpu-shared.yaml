# The first GPU serves small jobs; the others stay whole, as nvidia.com/gpu, for training.
version: v1
sharing:
  mps:
    resources:
      - name: nvidia.com/gpu
        devices: 1         # a count; [0] or a list of UUIDs names GPUs exactly
        rename: gpu-small  # pods ask for nvidia.com/gpu-small
        replicas: 6

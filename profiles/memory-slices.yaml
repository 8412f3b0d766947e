# Two sizes on each GPU, 14 GiB in all, in the form that nos writes. Slices limit memory, not threads.
version: v1
sharing:
  mps:
    resources:
      - {name: nvidia.com/gpu, rename: gpu-2gb, memoryGB: 2, replicas: 3}
      - {name: nvidia.com/gpu, rename: gpu-4gb, memoryGB: 4, replicas: 2}

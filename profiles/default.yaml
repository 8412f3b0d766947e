# Four MPS shares of each GPU. Each client process gets a quarter of the memory and of the threads.
# This directory's default, because of its name.
version: v1
sharing:
  mps:
    resources:
      - name: nvidia.com/gpu
        replicas: 4

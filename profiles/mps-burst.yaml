# Inference servers that seldom peak together: memory is split, but a client may use half of the threads.
version: v1
sharing:
  mps:
    resources:
      - name: nvidia.com/gpu
        replicas: 4
        memory: 22%        # leaves room for the MPS server and the CUDA contexts
        threadPercent: 50

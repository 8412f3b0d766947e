---
gpu:
  vars:
    gpu_sharing_profiles:
      quarters:
        version: v1
        sharing:
          mps:
            resources:
              - {name: nvidia.com/gpu, replicas: 4}
      slices:
        version: v1
        sharing:
          mps:
            resources:
              - {name: nvidia.com/gpu, rename: gpu-2gb, memoryGB: 2, replicas: 3}
              - {name: nvidia.com/gpu, rename: gpu-4gb, memoryGB: 4, replicas: 2}
  children:
    inference:
      hosts:
        infer[01:04].example.com:
      vars:
        gpu_sharing_profile: quarters
        gpu_sharing_mode: continuous
    workstations:
      hosts:
        desk01.example.com:
      vars:
        gpu_sharing_profile: slices

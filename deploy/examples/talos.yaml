# Talos with NVIDIA's two system extensions. From Sidero's source and docs; not run there.
# Label the namespace pod-security.kubernetes.io/enforce=privileged, and each GPU node nvidia.com/gpu.present=true.

# Only `plugin: stock` uses this. Workloads need it too, unless it is containerd's default.
runtimeClassName: nvidia

# GKE Standard. From Google's and NVIDIA's docs. Run under GKE's quota rule and driver layout, not on GKE.

# Optional: without it the node's whole root is mounted, read-only, and searched.
nvidiaDriverRoot: /home/kubernetes/bin/nvidia
# This label turns GKE's own device plugin off. Pools without it are left to GKE.
nodeSelector:
  gke-no-default-nvidia-gpu-device-plugin: "true"

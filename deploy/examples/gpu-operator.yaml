# Beside the GPU Operator, installed with --set devicePlugin.enabled=false --set cdi.enabled=false.
# From the Operator's source and docs. Run with its labels and a stand-in for its driver root, not with it.

# Leave this out if the driver is installed on the nodes themselves.
nvidiaDriverRoot: /run/nvidia/driver
# With this the Operator waits for the pods to end before it unloads the driver. Leave it out before 26.7.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"

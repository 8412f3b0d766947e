# In place of nos's device plugin; install it in the namespace nebuly-nvidia.
# From nos's source. Run with a ConfigMap and labels like those that nos writes, not with nos.

config:
  # nos writes a profile for each node here, and names it in the node's label.
  name: nos-device-plugin-configs
  # Until it has.
  default: unshared
nodeSelector:
  nos.nebuly.com/gpu-partitioning: mps

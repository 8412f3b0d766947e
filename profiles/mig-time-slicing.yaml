# Two pods on each of the smallest MIG instances of an 80 GB A100 or H100; larger instances stay exclusive.
# The instances must exist already: the agent never creates them.
version: v1
flags:
  migStrategy: mixed
sharing:
  timeSlicing:
    resources:
      - name: nvidia.com/mig-1g.10gb
        replicas: 2

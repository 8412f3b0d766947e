"""The kubelet's messages. `make stubs` generates the modules here from the `.proto` files."""

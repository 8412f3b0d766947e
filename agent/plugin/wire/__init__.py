"""The kubelet's messages. `make generated` generates the modules here from the `.proto` files."""

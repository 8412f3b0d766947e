"""The simulated MPS programs. They run under `python -IS`, so they import only the standard library."""

"""Adapters to the machine: NVML, MPS, processes and files."""

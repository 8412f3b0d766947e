"""Profiles that give each GPU shares of its own."""

from tests.plugin.layouts import GPU

LARGE_SLICE = "nvidia.com/gpu-4gb"


def slices(gpu, gb, replicas):
    return {"name": GPU, "rename": f"gpu-{gb}gb", "memoryGB": gb, "devices": [gpu], "replicas": replicas}


def replicas(gpu, count, **keys):
    return {"name": GPU, "devices": [gpu], "replicas": count} | keys


def sharing(*mps, time_sliced=()):
    blocks = {"mps": mps, "timeSlicing": time_sliced}
    return {"version": "v1", "sharing": {key: {"resources": list(one)} for key, one in blocks.items() if one}}

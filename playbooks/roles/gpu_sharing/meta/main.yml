---
galaxy_info:
  author: The gpu-sharing-agent project
  description: Share a host's NVIDIA GPUs through MPS, and keep that across reboots
  license: Apache-2.0
  min_ansible_version: "2.16"
  platforms:
    - name: Debian
      versions: [bookworm]
dependencies: []

---
- name: Skip a host with no GPU
  ansible.builtin.debug:
    msg: "Skipped: {{ inventory_hostname }} has no NVIDIA GPU on its PCI bus, and no driver that lists one."

- name: Record that there is no GPU
  ansible.builtin.set_fact:
    gpu_sharing_report: {state: no-gpu, ready: false, resources: {}, gpus: [], daemons: []}

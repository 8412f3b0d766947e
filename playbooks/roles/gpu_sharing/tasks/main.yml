---
- name: Look at the host
  ansible.builtin.import_tasks: probe.yml

- name: Remove the agent
  ansible.builtin.include_tasks: absent.yml
  when: gpu_sharing_state == 'absent'

- name: Provision the host
  ansible.builtin.include_tasks:
    file: "{{ 'present' if __gpu_sharing_host.may_have_gpu or __gpu_sharing_host.installed else 'no_gpu' }}.yml"
  when: gpu_sharing_state == 'present'

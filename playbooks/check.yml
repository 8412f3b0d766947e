---
- name: Show what apply would change on every host
  hosts: "{{ gpu_sharing_hosts | default('gpu') }}"
  check_mode: true
  diff: true
  become: true
  gather_facts: false
  roles:
    - role: gpu_sharing

---
- name: Verify that check mode installed nothing
  hosts: gpu
  gather_facts: false
  tasks:
    - name: Look for the role's files
      ansible.builtin.command: find /etc /opt /run /usr/local /var/lib -name *gpu-sharing*
      register: found
      changed_when: false
      failed_when: found.stdout != '' or found.rc != 0

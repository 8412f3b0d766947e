---
- name: Destroy
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Remove the hosts
      ansible.builtin.command:
        argv: "{{ ['podman', 'rm', '--force', '--ignore', '--time', '20'] + groups.gpu }}"
      changed_when: true
      when: lookup('ansible.builtin.env', 'MOLECULE_BOXED') == '1'

---
- name: Create
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Boot the hosts, and build a wheel from the checkout
      ansible.builtin.command:
        argv: [.venv/bin/python, -m, tests.ansible.hosts]
        chdir: "{{ project }}"
      changed_when: true

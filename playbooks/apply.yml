---
- name: Share the GPUs
  hosts: "{{ gpu_sharing_hosts | default('gpu') }}"
  serial: "{{ gpu_sharing_serial | default([1, '25%']) }}"
  become: true
  gather_facts: false
  pre_tasks:
    # max_fail_percentage would also stop a batch's healthy hosts halfway, and `meta: end_play` exits 0.
    - name: Start no batch after a failure
      ansible.builtin.fail:
        msg: "Not started, since {{ ansible_play_hosts_all | difference(ansible_play_hosts) | join(', ') }} failed."
      when: ansible_play_hosts | length < ansible_play_hosts_all | length
  roles:
    - role: gpu_sharing

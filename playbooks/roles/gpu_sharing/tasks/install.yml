---
- name: Say what would be installed
  ansible.builtin.debug:
    msg: >-
      Would install release {{ __gpu_sharing_release }} of the agent.
      {{ 'The plan is that of the installed one.' if __gpu_sharing_host.installed else 'Until then there is no plan to show.' }}
  changed_when: true
  when: __gpu_sharing_checking

- name: Install the release
  when: not __gpu_sharing_checking
  block:
    - name: Make the directory of releases
      ansible.builtin.file:
        path: "{{ __gpu_sharing_home }}/releases"
        state: directory
        owner: root
        group: root
        mode: "0755"

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ __gpu_sharing_package.path }}"
        dest: "{{ __gpu_sharing_home }}/releases/{{ __gpu_sharing_release }}.tar"
        mode: "0600"
      diff: false

    - name: Make the release's environment
      ansible.builtin.script: install.sh
      environment:
        PYTHON: "{{ __gpu_sharing_host.python }}"
        RELEASE: "{{ __gpu_sharing_home }}/releases/{{ __gpu_sharing_release }}"
      changed_when: true

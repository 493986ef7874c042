---
- name: Stop the control planes
  ansible.builtin.systemd_service:
    name: ramet-controlplane
    state: stopped
  when: "'ramet-controlplane.service' in ansible_facts.ramet.active_services"

- name: Restore the database from one control host
  run_once: true
  block:
    - name: Copy the backup
      ansible.builtin.copy:
        src: "{{ backup_opened.path }}"
        dest: "{{ backup_staging }}"
        owner: root
        group: root
        mode: "0600"
      diff: false

    - name: Load it, in one transaction
      ramet_database:
        url: "{{ cluster.database_url }}"
        action: load
        path: "{{ backup_staging }}"
        overwrite: "{{ backup_overwrite }}"
  always:
    - name: Delete the host's copy
      ansible.builtin.file:
        path: "{{ backup_staging }}"
        state: absent

---
- name: Check the backup, and read its secrets
  ramet_backup_file:
    path: "{{ backup_file }}"
  run_once: true
  register: backup_opened

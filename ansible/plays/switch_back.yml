---
- name: Switch back {{ rollout_title | default('nothing') }}
  # In the inventory's order. That of the rollout's own groups is the order in which the hosts answered.
  hosts: ramet:&{{ rollout_hosts | default('rollout_nobody') }}
  serial: "{{ rollout_serial | default(1) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles:
    - {role: cluster, tags: [never]}
  tasks:
    - name: Go back
      ansible.builtin.import_role:
        name: rollout
        tasks_from: back
      when: not rollout_report_only | bool

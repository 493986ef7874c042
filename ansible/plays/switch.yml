---
- name: Switch {{ rollout_title | default('nothing') }}
  # In the inventory's order. That of the rollout's own groups is the order in which the hosts answered.
  hosts: ramet:&{{ rollout_hosts | default('rollout_nobody') }}
  serial: "{{ rollout_serial | default(1) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles:
    # For their variables.
    - {role: cluster, tags: [never]}
    - {role: firecracker, tags: [never]}
    - role: overlaybd
      tags: [overlaybd]
      when: ramet_runs_agent and ramet_disks == 'overlaybd' and not rollout_report_only | bool
    - role: rollout
      when: not rollout_report_only | bool

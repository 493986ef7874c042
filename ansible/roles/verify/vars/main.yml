---
verify_units_of:
  ramet_postgresql: [postgresql]
  ramet_s3: [ramet-s3]
  ramet_nfs: [nfs-server]
  ramet_balancer: [haproxy]
  ramet_monitoring: [prometheus]
verify_agent_units: >-
  {{ ['ramet-kvm', 'ramet-hardening', 'ramet-hostagent'] + (['overlaybd-tcmu'] if ramet_disks == 'overlaybd' else [])
     + (['ramet-layers'] if ramet_in_cluster or ramet_disks == 'overlaybd' else []) }}
verify_units: >-
  {{ (['ramet-firewall'] + (['ramet-controlplane'] if ramet_runs_controlplane else [])
      + (verify_agent_units if ramet_runs_agent else [])
      + group_names | select('in', verify_units_of) | map('extract', verify_units_of) | flatten)
     | map('regex_replace', '$', '.service') }}
verify_listing: "{{ verify_listed.hosts | default([]) | selectattr('id', '==', inventory_hostname) | first | default({}) }}"
verify_problems: >-
  {{ verify_audit.problems
     + ((verify_doctor.stdout_lines + verify_doctor.stderr_lines) | select | reject('match', 'ok ') | list
        if verify_doctor.rc | default(0) != 0 else [])
     + ([verify_listed.msg] if verify_listed is failed and inventory_hostname == ansible_play_batch[0] else [])
     + (['the cluster does not hear from this host'] if 'hosts' in verify_listed and ramet_runs_agent
        and not verify_listing.answers | default(false) else [])
     + (['the API does not answer through the balancer: ' ~ verify_front.msg] if verify_front is failed else []) }}

---
- name: Read how the previous release ran
  ramet_state:
    show: previous
  register: rollout_previous
  no_log: true
  when: rollout_backwards | default(false) and rollout_goes_back

- name: Ask the coming release what it could resume here
  ansible.builtin.command:
    argv: [python3, -c, "{{ rollout_with_settings }}"]
    stdin: "{{ [settings, '', [directory ~ '/venv/bin/ramet', 'upgrade', 'offer']] | to_json }}"
  vars:
    directory: "{{ rollout_previous.directory | default(release_directory) }}"
    settings: >-
      {{ rollout_previous.files['/etc/ramet/hostagent.env'] if rollout_previous is not skipped
         else lookup('template', role_path ~ '/../hostagent/templates/hostagent.env.j2') }}
  register: rollout_offer
  changed_when: false
  failed_when: false
  no_log: true
  when: ramet_runs_agent and rollout_changes_release

- name: Refuse a release that does not run here
  ansible.builtin.fail:
    msg: "No host was switched, since the coming release fails on this one: {{ rollout_offer.stderr }}"
  when: rollout_offer.rc | default(0) != 0

- name: Compare that with the sandboxes
  vars:
    offers: "{{ ansible_play_batch | map('extract', hostvars) | selectattr('rollout_offer.rc', 'defined') }}"
    leader: "{{ hostvars[cluster_leader] }}"
  when: groups.rollout_changing | default([]) | length > 0
  run_once: true
  block:
    - name: Read the control plane's settings
      ramet_state:
        show: good
      delegate_to: "{{ cluster_leader }}"
      register: rollout_plane
      no_log: true

    - name: Ask the coming release what it would strand
      ansible.builtin.command:
        argv: [python3, -c, "{{ rollout_with_settings }}"]
        stdin: "{{ [rollout_plane.files['/etc/ramet/controlplane.env'], by_host | to_json, command] | to_json }}"
      vars:
        by_host: >-
          {{ dict(offers | map(attribute='inventory_hostname')
                  | zip(offers | map(attribute='rollout_offer.stdout') | map('from_json'))) }}
        # Under --limit the control host may not be changing.
        directory: >-
          {{ leader.rollout_previous.directory | default(rollout_plane.directory) if rollout_backwards | default(false)
             else leader.release_directory | default(rollout_plane.directory) }}
        # Unlike setpriv, this gives the user its own HOME, where libpq looks for a certificate.
        command: [runuser, --user, ramet, --, "{{ directory }}/venv/bin/ramet", upgrade, check]
      delegate_to: "{{ cluster_leader }}"
      register: rollout_report
      changed_when: false
      failed_when: false
      no_log: true

    - name: Report, and refuse to strand a sandbox unasked
      ansible.builtin.debug:
        msg: |
          {{ [rollout_report.stdout, rollout_report.stderr] | select | join('\n') }}
          {% if refused %}
          No host was switched.{{ ' To accept this, add `-e rollout_accept_stranded=true`.' if rollout_report.rc == 3 else '' }}
          {% endif %}
      vars:
        refused: "{{ rollout_report.rc != 0 and not (rollout_report.rc == 3 and rollout_accept_stranded | bool) }}"
      failed_when: refused

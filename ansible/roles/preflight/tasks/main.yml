---
- name: Survey the host
  ramet_facts:
    address_pool: "{{ ramet_address_pool }}"
    first_uid: "{{ ramet_jail_first_uid }}"

- name: Judge the data volume
  ramet_volume:
    path: "{{ ramet_data_dir }}"
    device: "{{ storage_device }}"
    erase: "{{ storage_erase }}"
  check_mode: true
  changed_when: false
  register: preflight_volume

- name: Refuse a host that cannot run Ramet
  ansible.builtin.fail:
    msg: |
      {{ preflight_problems | length }} problem(s), and nothing was changed:
      {% for problem in preflight_problems %}
      - {{ problem }}
      {% endfor %}
  when: preflight_problems | length > 0

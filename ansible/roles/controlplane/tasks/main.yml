---
- name: Make the control plane's user
  ansible.builtin.user:
    name: ramet
    system: true
    home: "{{ controlplane_base_settings.home }}"
    create_home: false
    shell: /usr/sbin/nologin

- name: Write the control plane's settings
  ansible.builtin.template:
    src: controlplane.env.j2
    dest: /etc/ramet/controlplane.env
    owner: root
    group: root
    mode: "0600"
  # Settings may hold secrets.
  diff: false

- name: Install the control plane's unit
  ansible.builtin.template:
    src: ramet-controlplane.service.j2
    dest: /etc/systemd/system/ramet-controlplane.service
    owner: root
    group: root
    mode: "0644"

- name: Run the control plane
  ramet_unit:
    name: ramet-controlplane.service
    reads: [/etc/ramet/controlplane.env, "{{ ramet_token_file }}", /opt/ramet/current]

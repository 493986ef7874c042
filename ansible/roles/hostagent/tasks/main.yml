---
- name: Write the agent's settings
  ansible.builtin.template:
    src: hostagent.env.j2
    dest: /etc/ramet/hostagent.env
    owner: root
    group: root
    mode: "0600"
  # Settings may hold secrets.
  diff: false

- name: Install the agent's units
  ansible.builtin.template:
    src: "{{ item }}.j2"
    dest: /etc/systemd/system/{{ item }}
    owner: root
    group: root
    mode: "0644"
  loop: "{{ ['ramet-hostagent.service'] + (['ramet-layers.service'] if hostagent_has_layers else []) }}"

- name: Run the layer endpoint
  ramet_unit:
    name: ramet-layers.service
    reads: [/etc/ramet/hostagent.env, /opt/ramet/current]
  when: hostagent_has_layers

- name: Run the host agent
  ramet_unit:
    name: ramet-hostagent.service
    reads: [/etc/ramet/hostagent.env, "{{ ramet_token_file }}", /opt/ramet/current, /opt/ramet/firecracker]

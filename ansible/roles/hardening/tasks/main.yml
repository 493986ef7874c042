---
- name: Write the kernel's settings and the unit that applies them
  ansible.builtin.template:
    src: "{{ item.key }}"
    dest: "{{ item.value }}"
    owner: root
    group: root
    mode: "0644"
  loop: "{{ files | dict2items }}"
  loop_control:
    label: "{{ item.value }}"
  vars:
    files:
      sysctl.conf.j2: /etc/sysctl.d/90-ramet-hardening.conf
      ramet-hardening.service.j2: /etc/systemd/system/ramet-hardening.service

- name: Apply them now and at every boot
  ramet_unit:
    name: ramet-hardening.service
    reads: [/etc/sysctl.d/90-ramet-hardening.conf]

- name: Warn of CPU flaws that this host does not mitigate
  ansible.builtin.debug:
    msg: >-
      The kernel calls this host vulnerable to {{ ansible_facts.ramet.cpu_weaknesses | join(', ') }}. Update its
      microcode and kernel, and boot without mitigations=off, before it runs sandboxes of different tenants.
  when: ansible_facts.ramet.cpu_weaknesses | length > 0

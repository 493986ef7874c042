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
      sysctl.conf.j2: /etc/sysctl.d/90-ramet-kvm.conf
      ramet-kvm.service.j2: /etc/systemd/system/ramet-kvm.service

- name: Apply them now and at every boot
  ramet_unit:
    name: ramet-kvm.service
    reads: [/etc/sysctl.d/90-ramet-kvm.conf]

---
- name: Write the rules, if nftables accepts them
  ansible.builtin.template:
    src: firewall.nft.j2
    dest: /etc/ramet-firewall.nft
    owner: root
    group: root
    mode: "0644"
    validate: /usr/sbin/nft --check --file %s

- name: Install the unit that loads them
  ansible.builtin.copy:
    src: ramet-firewall.service
    dest: /etc/systemd/system/
    owner: root
    group: root
    mode: "0644"

- name: Load them now and at every boot
  ramet_unit:
    name: ramet-firewall.service
    reads: [/etc/ramet-firewall.nft]
    reload: true

---
firewall_ssh_ports: "{{ ansible_facts.ramet.ssh_ports }}"
firewall_api_sources: []
firewall_open_tcp_ports: []
firewall_open_udp_ports: []
firewall_guest_ports: []
firewall_forward_others: false

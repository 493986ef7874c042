---
ramet_uses_kvm: "{{ ramet_engine == 'firecracker' or ramet_accel == 'kvm' }}"
ramet_arch: "{{ ansible_facts.ramet.architecture }}"
ramet_agent_home: "{{ ramet_data_dir }}/agent"
ramet_program: /opt/ramet/current/venv/bin/ramet
ramet_token_file: /etc/ramet/agent-token

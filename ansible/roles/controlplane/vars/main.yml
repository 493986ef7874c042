---
controlplane_base_settings:
  home: /var/lib/ramet-controlplane
  cache: /var/lib/ramet-controlplane/cache
  bind: "{{ controlplane_bind }}"
  port: "{{ ramet_api_port }}"
  agent_port: "{{ ramet_agent_port }}"
  log_level: "{{ ramet_log_level }}"

---
controlplane_base_settings:
  home: /var/lib/ramet-controlplane
  cache: /var/lib/ramet-controlplane/cache
  bind: "{{ controlplane_bind }}"
  port: "{{ ramet_api_port }}"
  agent_port: "{{ ramet_agent_port }}"
  log_level: "{{ ramet_log_level }}"
controlplane_front_settings:
  domain: "{{ controlplane_domain }}"
  tls_cert_file: "{{ controlplane_tls_cert_file }}"
  tls_key_file: "{{ controlplane_tls_key_file }}"
  trusted_proxies: "{{ controlplane_trusted_proxies }}"
controlplane_tls_files: "{{ [controlplane_tls_cert_file, controlplane_tls_key_file] | select | list }}"

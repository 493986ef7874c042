---
secrets_pinned:
  api-key: "{{ cluster_api_key }}"
  admin-key: "{{ cluster_admin_key }}"
  join-token: "{{ cluster_join_token }}"
  database-password: "{{ cluster_database_password }}"
  s3-access-key: "{{ cluster_s3_access_key }}"
  s3-secret-key: "{{ cluster_s3_secret_key }}"
secrets_hex: "{{ lookup('pipe', 'openssl rand -hex 160') }}"
# A client that trusts this authority trusts it for the one domain.
secrets_authority_command: >-
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 -keyout - -subj '/CN=Ramet cluster authority'
  -addext keyUsage=critical,keyCertSign -addext 'nameConstraints=critical,permitted;DNS:{{ cluster_domain }}'
secrets_needs_authority: >-
  {{ cluster_domain != '' and cluster.groups.balancer | map('extract', hostvars)
     | map(attribute='tls_cert_file', default='') | reject | list | length > 0 }}
secrets_known: >-
  {{ secrets_read.results | map(attribute='held') | reverse | combine
     | combine(backup_opened.secrets | default({}), secrets_pinned | dict2items | selectattr('value') | items2dict) }}
secrets_joined_hosts: >-
  {{ ansible_play_batch | difference(cluster.groups.control) | map('extract', hostvars)
     | selectattr('ansible_facts.ramet.has_join_token') | map(attribute='inventory_hostname') | sort }}

---
packages_needed: >-
  {{ ['ca-certificates', 'e2fsprogs', 'kmod', 'nftables', 'procps', 'xfsprogs']
     + ['python3-apt', 'python3-pip', 'python3-venv']
     + (['qemu-system-x86'] if ramet_engine == 'qemu' else [])
     + (['qemu-utils', 'qemu-system-common'] if ramet_disks == 'qcow2' else [])
     + packages_extra }}
packages_missing: "{{ packages_needed | reject('in', ansible_facts.ramet.packages) }}"

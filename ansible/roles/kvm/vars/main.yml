---
kvm_modules: "{{ ['tun', 'veth', 'nf_conntrack'] + ([ansible_facts.ramet.kvm_module or 'kvm'] if ramet_uses_kvm else []) }}"
kvm_base_sysctls:
  net.ipv4.ip_forward: 1
  # A sandbox may hold 8192 flows.
  net.netfilter.nf_conntrack_max: 1048576
  # All network namespaces share one neighbour table, and a sandbox has several entries.
  net.ipv4.neigh.default.gc_thresh1: 8192
  net.ipv4.neigh.default.gc_thresh2: 32768
  net.ipv4.neigh.default.gc_thresh3: 65536
  # Each range that a guest's balloon frees becomes a mapping of its own.
  vm.max_map_count: 1048576

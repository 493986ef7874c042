---
ramet:
  hosts:
    rack1-host1:
      ansible_host: 192.0.2.10
      ansible_user: admin
      # A blank disk, by a name that is the same after a reboot.
      storage_device: /dev/disk/by-id/nvme-EXAMPLE_SERIAL
  vars:
    # The API listens on loopback unless told otherwise. It is plain HTTP: keep it on a network that you trust.
    controlplane_bind: 0.0.0.0
    firewall_api_sources: [192.0.2.0/24]
    # Any setting of docs/configuration.md, in lower case and without RAMET_.
    hostagent_settings:
      egress_allow: ["10.20.0.5:3128"]

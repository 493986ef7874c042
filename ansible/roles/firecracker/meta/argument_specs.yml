---
argument_specs:
  main:
    short_description: Installs Firecracker and its jailer beside older versions, which paused sandboxes may need.
    options:
      firecracker_version:
        description: 1.17.0 or later. New VMs use the newest version that a host has.
        default: 1.17.0
      firecracker_release_url:
        description: Where the release's files are. The default is upstream's, on GitHub.
      firecracker_sha256:
        description: >-
          The archive's checksum. The default is the pin in this role's vars/main.yml or, for a version that has none,
          the one in the .sha256.txt beside the archive.

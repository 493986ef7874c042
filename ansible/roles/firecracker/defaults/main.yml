---
firecracker_version: 1.17.0
firecracker_release_url: https://github.com/firecracker-microvm/firecracker/releases/download/v{{ firecracker_version }}
firecracker_sha256: "{{ firecracker_pins[firecracker_archive] | default('') }}"

---
firecracker_build: v{{ firecracker_version }}-{{ ramet_arch }}
firecracker_archive: firecracker-{{ firecracker_build }}.tgz
firecracker_directory: /opt/ramet/firecracker/{{ firecracker_version }}
firecracker_pins:
  firecracker-v1.17.0-x86_64.tgz: 06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558
  firecracker-v1.17.0-aarch64.tgz: e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256

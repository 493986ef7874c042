"""Real Debian VMs under QEMU's emulation, each with systemd, sshd and a /dev/kvm of its own."""

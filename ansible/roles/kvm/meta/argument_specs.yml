---
argument_specs:
  main:
    short_description: Loads KVM and tunes the kernel for many small VMs, with no reboot.
    options:
      kvm_min_timer_period_us:
        description: The shortest period of a guest's timer on x86_64, which bounds the host time that it can cost.
        type: int
        default: 500
      kvm_sysctls:
        description: Kernel settings to add to, or override, those in this role's vars/main.yml.
        type: dict
        default: {}

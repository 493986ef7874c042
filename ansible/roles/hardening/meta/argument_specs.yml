---
argument_specs:
  main:
    short_description: Closes the side channels that Firecracker's production host guide lists. KSM is always off.
    options:
      hardening_disable_smt:
        description: Take each core's second thread offline. Leave it on only if all sandboxes are one tenant's.
        type: bool
        default: true
      hardening_disable_swap:
        description: Turn swap off, so that no guest's memory is left on a swap device.
        type: bool
        default: true
      hardening_sysctls:
        description: Kernel settings to add to, or override, those in this role's vars/main.yml.
        type: dict
        default: {}

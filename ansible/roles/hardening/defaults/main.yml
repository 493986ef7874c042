---
hardening_disable_smt: true
hardening_disable_swap: true
hardening_sysctls: {}

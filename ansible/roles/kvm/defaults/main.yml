---
kvm_min_timer_period_us: 500
kvm_sysctls: {}

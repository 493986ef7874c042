---
hardening_base_sysctls:
  # Writing to a serial console stalls the kernel, and a guest can make it log.
  kernel.printk: 1 4 1 7
  kernel.dmesg_restrict: 1
  kernel.kptr_restrict: 2
  # A core dump of a VM's process would hold its guest's memory.
  fs.suid_dumpable: 0
  fs.protected_hardlinks: 1
  fs.protected_symlinks: 1
  net.ipv4.conf.all.accept_redirects: 0
  net.ipv4.conf.all.send_redirects: 0
  net.ipv4.conf.default.send_redirects: 0

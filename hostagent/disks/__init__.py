"""Root disks: a chain of read-only layers under one writable layer."""

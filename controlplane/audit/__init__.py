"""The audit trail: filling it from the hosts, reading it, exporting it, and letting it expire."""

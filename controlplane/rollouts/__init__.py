"""What trainers need and E2B has no call for: groups, rollbacks, and runs with their leases and checkpoints."""

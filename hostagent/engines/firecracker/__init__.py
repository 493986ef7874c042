"""Unmodified Firecracker under its jailer."""

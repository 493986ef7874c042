"""The guest kernel's configuration, and its build."""

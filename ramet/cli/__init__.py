"""The `ramet` command. It is the only code that imports both services."""

"""The way to the servers that run in a sandbox."""

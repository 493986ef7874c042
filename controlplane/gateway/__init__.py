"""The way in to sandboxes: the sandbox protocol, and the servers that run in them."""

"""The host agent: runs the microVMs of one host and serves the E2B sandbox protocol for them."""

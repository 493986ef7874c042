"""Reaching a Ramet over HTTP, for the command line and the Python client."""

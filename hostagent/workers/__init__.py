"""Processes that carry sandboxes' commands, files and ports, so that a large host's traffic is not bound to one core.

A worker holds the link to each of its sandboxes' guests, and nothing that must last. The agent does all else, and its
own requests to a guest pass through the worker. So the agent can serve any request too, and gets those that a worker
cannot judge.
"""

"""E2B's sandbox protocol, which its `envd` serves inside a sandbox and Ramet serves here, outside it."""

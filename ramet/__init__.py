"""What the control plane and the host agent share, and the CLI that composes them."""

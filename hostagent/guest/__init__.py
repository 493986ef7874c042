"""The host's side of guestd: its frames, the link that carries them, and its operations."""

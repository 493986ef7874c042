"""Templates: building the base one, and booting each once."""

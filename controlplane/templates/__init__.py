"""Templates as E2B has them: builds, tags and images that are built on first use."""

"""What is built for guests: their kernel, their daemon and the base template."""

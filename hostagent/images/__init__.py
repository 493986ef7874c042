"""Container images: fetching them, and unpacking them into disk layers."""

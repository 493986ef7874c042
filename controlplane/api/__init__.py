"""E2B's REST API. Routes parse and delegate."""

"""The control plane: the E2B REST API, the catalogue, the database and the gateway to sandboxes."""

"""The database, which is the truth about teams, sandboxes and the catalogue."""

"""Template builds: their steps, the cache of those, and uploaded files."""

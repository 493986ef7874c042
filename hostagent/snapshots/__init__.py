"""Snapshots: their manifests, the layers these name, and how both are kept and collected."""

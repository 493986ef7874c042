---
preflight_min_memory_mb: 1800
preflight_min_free_mb: 2048
preflight_ignore: []

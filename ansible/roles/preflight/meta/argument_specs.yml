---
argument_specs:
  main:
    short_description: Surveys the host and refuses it, with every reason at once, before anything is changed.
    options:
      preflight_min_memory_mb:
        description: The least memory that a host may have.
        type: int
        default: 1800
      preflight_min_free_mb:
        description: The least free space under /opt, where releases go.
        type: int
        default: 2048
      preflight_ignore:
        description: Rules to overlook, by the name that the report gives them. The guard on disks cannot be.
        type: list
        elements: str
        default: []

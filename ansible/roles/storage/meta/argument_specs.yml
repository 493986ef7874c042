---
argument_specs:
  main:
    short_description: Makes and mounts the XFS volume, with reflinks and project quotas, at ramet_data_dir.
    options:
      storage_device:
        description: >-
          The disk, best by its name in /dev/disk/by-id. It is formatted only if blank. Leave this empty if
          ramet_data_dir is on such a filesystem already.
        default: ""
      storage_erase:
        description: >-
          Repeat storage_device here to have it formatted though it holds data. A disk in use, or one that holds
          Ramet's own volume, is not formatted even then.
        default: ""

---
argument_specs:
  main:
    short_description: Installs what `make dist` wrote under /opt/ramet, the `ramet` command, and the services' secret.
    description: Earlier releases stay in /opt/ramet/releases and /opt/ramet/images. It takes ramet_dist_dir.
    options: {}

---
argument_specs:
  main:
    short_description: Runs the control plane, which serves the E2B API, as the unprivileged user `ramet`.
    options:
      controlplane_bind:
        description: The address to listen on. Any but loopback needs firewall_api_sources too.
        default: 127.0.0.1
      controlplane_settings:
        description: More settings of docs/configuration.md, in lower case and without RAMET_.
        type: dict
        default: {}

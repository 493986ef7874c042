"""Groups of settings, which `ramet.config.Settings` joins. docs/configuration.md lists them."""

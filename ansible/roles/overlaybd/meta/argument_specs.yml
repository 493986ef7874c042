---
argument_specs:
  main:
    short_description: Installs overlaybd and runs its daemon as docs/overlaybd.md asks.
    options:
      overlaybd_version:
        description: The release. Another one needs overlaybd_package too, as its name holds a date and a commit.
        default: 1.0.18
      overlaybd_package:
        description: The name of the .deb. The default is upstream's for this host's libraries and architecture.
      overlaybd_release_url:
        description: Where the release's files are. The default is upstream's, on GitHub.
      overlaybd_release_api:
        description: GitHub's description of the release, which has a digest for each file.
      overlaybd_sha256:
        description: >-
          The package's checksum. Upstream publishes no file of them. If this is empty, a download is checked against
          the digest from overlaybd_release_api, and a local file against a NAME.sha256.txt beside it.
        default: ""
      overlaybd_cache_gb:
        description: The size of the daemon's cache of remote layers.
        type: int
        default: 16

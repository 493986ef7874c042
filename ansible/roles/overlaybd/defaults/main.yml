---
overlaybd_version: 1.0.18
overlaybd_package: overlaybd-{{ overlaybd_version }}-20260710.cee2186.ubuntu1.{{ overlaybd_built_for }}.{{ ramet_arch }}.deb
overlaybd_release_url: https://github.com/containerd/overlaybd/releases/download/v{{ overlaybd_version }}
overlaybd_release_api: https://api.github.com/repos/containerd/overlaybd/releases/tags/v{{ overlaybd_version }}
overlaybd_sha256: ""
overlaybd_cache_gb: 16

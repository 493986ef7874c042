---
controlplane_bind: 127.0.0.1
controlplane_settings: {}

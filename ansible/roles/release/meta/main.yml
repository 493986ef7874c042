---
dependencies:
  - role: ramet

---
packages_extra: []

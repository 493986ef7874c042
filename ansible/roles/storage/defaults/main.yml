---
storage_device: ""
storage_erase: ""

---
hostagent_settings: {}
hostagent_start_timeout_s: 1800

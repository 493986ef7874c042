"""What a host notes for the audit trail, outside the guests that it tells of."""

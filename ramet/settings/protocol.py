"""The limits of E2B's sandbox protocol. docs/sandbox-protocol.md lists them."""

from pydantic import BaseModel, Field


class ProtocolSettings(BaseModel):
    max_message_mb: int = Field(default=32, ge=1)
    max_listing_mb: int = Field(default=32, ge=1)
    max_upload_files: int = Field(default=100_000, ge=1)
    missed_output_kb: int = Field(default=1024, ge=64, le=1 << 20)
    audit_output_kb: int = Field(default=4, ge=0, le=256)
    max_watchers: int = Field(default=100, ge=1, le=1 << 16)
    max_watched_directories: int = Field(default=100_000, ge=1, le=1 << 20)
    watch_queue_kb: int = Field(default=4096, ge=1, le=1 << 20)

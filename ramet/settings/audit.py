"""How much the audit trail holds. docs/audit.md lists these."""

from pydantic import BaseModel, Field


class AuditSettings(BaseModel):
    audit_retention_days: float = Field(default=7, gt=0, le=36500)
    audit_spool_mb: int = Field(default=1024, ge=1)

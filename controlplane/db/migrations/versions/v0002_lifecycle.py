"""A sandbox's options, traffic token, expiry and cause of its end, and idempotency keys."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("sandboxes", Column("options", JSON, nullable=False, server_default="{}"))
    for name in ("traffic_token", "end_code", "idempotency_key", "request_digest"):
        op.add_column("sandboxes", Column(name, Text))
    op.add_column("sandboxes", Column("expires_at", BigInteger))
    op.create_index("sandboxes_by_expiry", "sandboxes", ["expires_at"])
    op.create_index("sandboxes_by_idempotency_key", "sandboxes", ["team_id", "idempotency_key"], unique=True)

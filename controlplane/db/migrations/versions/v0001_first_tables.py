"""Teams, keys, snapshots, templates and sandboxes."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Integer, Text

revision = "0001"
down_revision = None


def _team() -> Column[str]:
    return Column("team_id", Text, ForeignKey("teams.id"), nullable=False)


def _size() -> list[Column[int]]:
    return [Column(name, Integer, nullable=False) for name in ("cpu_count", "memory_mb", "disk_mb")]


def upgrade() -> None:
    teams = op.create_table("teams", Column("id", Text, primary_key=True))
    op.bulk_insert(teams, [{"id": "system"}, {"id": "default"}])
    op.create_table("api_keys", Column("hash", Text, primary_key=True), _team())
    op.create_table(
        "snapshots",
        Column("id", Text, primary_key=True),
        _team(),
        Column("host_id", Text, nullable=False),
        Column("has_memory", Boolean, nullable=False),
        *_size(),
    )
    op.create_table("templates", Column("id", Text, primary_key=True), _team(), Column("name", Text))
    op.create_index("templates_by_name", "templates", ["team_id", "name"], unique=True)
    op.create_table(
        "template_tags",
        Column("template_id", Text, ForeignKey("templates.id"), primary_key=True),
        Column("tag", Text, primary_key=True),
        _team(),
        Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
        Column("sandbox_id", Text, index=True),
        Column("created_at", BigInteger, nullable=False),
    )
    op.create_index("template_tags_by_age", "template_tags", ["team_id", "created_at", "snapshot_id"])
    op.create_table(
        "sandboxes",
        Column("id", Text, primary_key=True),
        _team(),
        Column("host_id", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("template_id", Text, nullable=False),
        Column("template_name", Text),
        Column("parent_id", Text),
        Column("snapshot_id", Text, ForeignKey("snapshots.id"), index=True),
        Column("next_snapshot_id", Text, ForeignKey("snapshots.id"), index=True),
        *_size(),
        Column("access_token", Text, nullable=False),
        Column("metadata", JSON, nullable=False),
        Column("network", JSON, nullable=False),
        Column("network_unconfirmed", Boolean, nullable=False),
        Column("started_at", BigInteger, nullable=False),
        Column("ends_at", BigInteger, nullable=False),
        Column("end_reason", Text),
    )
    op.create_index("sandboxes_by_age", "sandboxes", ["team_id", "started_at", "id"])
    op.create_index("sandboxes_by_end", "sandboxes", ["state", "ends_at"])
    op.create_table(
        "sandbox_labels",
        Column("sandbox_id", Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
        Column("key", Text, primary_key=True),
        _team(),
        Column("value", Text, nullable=False),
    )

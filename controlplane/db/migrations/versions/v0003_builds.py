"""Builds with their logs and uploads, a template's times and counts, and the names of deleted templates."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, ForeignKey, Integer, Text

revision = "0003"
down_revision = "0002"


def _team(*, primary_key: bool = False) -> Column[str]:
    return Column("team_id", Text, ForeignKey("teams.id"), nullable=False, primary_key=primary_key)


def upgrade() -> None:
    for name in ("created_at", "updated_at", "build_count", "spawn_count"):
        op.add_column("templates", Column(name, BigInteger, nullable=False, server_default="0"))
    op.add_column("templates", Column("last_spawned_at", BigInteger))
    tagged_at = "COALESCE((SELECT {}(created_at) FROM template_tags WHERE template_id = templates.id), 0)"
    op.execute(f"UPDATE templates SET created_at = {tagged_at.format('MIN')}, updated_at = {tagged_at.format('MAX')}")
    op.create_index("templates_by_age", "templates", ["team_id", "created_at", "id"])
    op.add_column("template_tags", Column("build_id", Text))
    op.create_index("ix_template_tags_build_id", "template_tags", ["build_id"])
    op.drop_index("template_tags_by_age")
    op.create_index("template_tags_by_age", "template_tags", ["team_id", "build_id", "created_at", "snapshot_id"])
    op.create_table("former_names", _team(primary_key=True), Column("name", Text, primary_key=True))
    op.create_table(
        "builds",
        Column("id", Text, primary_key=True),
        _team(),
        *(Column(name, Text, nullable=False) for name in ("template_id", "state", "lane")),
        Column("tags", JSON, nullable=False),
        *(Column(name, Integer, nullable=False) for name in ("cpu_count", "memory_mb", "disk_mb")),
        *(Column(name, Integer) for name in ("max_cpu_count", "max_memory_mb", "min_free_disk_mb")),
        *(Column(name, JSON) for name in ("recipe", "login", "failure")),
        Column("source", Text),
        *(Column(name, Text, index=True) for name in ("image", "pinned")),
        *(Column(name, Text, ForeignKey("snapshots.id"), index=True) for name in ("snapshot_id", "from_snapshot_id")),
        *(Column(name, Integer, nullable=False) for name in ("attempts", "log_count", "job_log_count")),
        *(Column(name, BigInteger, nullable=False) for name in ("created_at", "updated_at")),
    )
    op.create_index("builds_by_template", "builds", ["template_id", "created_at", "id"])
    op.create_index("builds_by_turn", "builds", ["state", "lane", "created_at", "team_id"])
    op.create_table(
        "build_logs",
        Column("build_id", Text, ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True),
        Column("number", Integer, primary_key=True),
        _team(),
        Column("at", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("level", "message")),
    )
    op.create_table(
        "upload_grants",
        Column("token_hash", Text, primary_key=True),
        _team(),
        Column("key", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
    )

"""The audit trail, lineage, and runs with their checkpoints."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Float, ForeignKey, Integer, Text, column

revision = "0005"
down_revision = "0004"
compatible = True

_TOTALS = ("seconds", "cpu_seconds", "memory_mb_seconds")
_INDEXES = {
    "builds_by_age": ("builds", ["created_at", "id", "team_id"]),
    "ix_events_at": ("events", ["at"]),
    "events_by_team": ("events", ["team_id", "id"]),
    "events_by_kind": ("events", ["team_id", "kind", "id"]),
    "events_by_sandbox": ("events", ["team_id", "sandbox_id", "id"]),
    "events_by_root": ("events", ["team_id", "root_id", "id"]),
    "ix_lineage_ended_at": ("lineage", ["ended_at"]),
    "lineage_by_state": ("lineage", ["team_id", "state", "created_at", "sandbox_id"]),
    "lineage_by_parent": ("lineage", ["team_id", "parent_id", "created_at", "sandbox_id"]),
    "ix_runs_closing": ("runs", ["closing"]),
    "ix_runs_lease_ends_at": ("runs", ["lease_ends_at"]),
    "runs_by_age": ("runs", ["team_id", "created_at", "name"]),
}
_BY_RUN = {"sandboxes": ["state"], "events": ["id"], "lineage": ["created_at", "sandbox_id"]}


def _columns(kind: Any, *names: str, **options: Any) -> list[Column[Any]]:
    return [Column(name, kind, **options) for name in names]


def upgrade() -> None:
    op.add_column("snapshots", Column("parent_id", Text))
    for each in _columns(Text, "root_id", "origin", "source", "base_id", "key_id", "run"):
        op.add_column("sandboxes", each)
    op.create_table(
        "events",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("at", BigInteger, nullable=False),
        *_columns(Text, "kind", "team_id", nullable=False),
        *_columns(Text, "key_id", "run", "sandbox_id", "parent_id", "root_id", "host_id"),
        Column("duration_ms", Float),
        Column("detail", JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "journals", Column("host_id", Text, primary_key=True), Column("position", BigInteger, nullable=False)
    )
    op.create_table(
        "lineage",
        Column("sandbox_id", Text, primary_key=True),
        *_columns(Text, "team_id", "root_id", "origin", "state", "host_id", nullable=False),
        *_columns(Text, "parent_id", "source", "key_id", "run", "end_code"),
        *_columns(Integer, "cpu_count", "memory_mb", nullable=False),
        Column("created_at", BigInteger, nullable=False),
        *_columns(BigInteger, "ended_at", "running_since"),
        *_columns(Float, *_TOTALS, nullable=False),
        Column("reward", Float),
        Column("labels", JSON, nullable=False),
    )
    op.create_table(
        "runs",
        Column("team_id", Text, ForeignKey("teams.id"), primary_key=True),
        Column("name", Text, primary_key=True),
        Column("created_at", BigInteger, nullable=False),
        *_columns(Text, "state", "on_expiry", nullable=False),
        Column("closing", Text),
        *_columns(BigInteger, "max_sandboxes", "max_memory_mb", "max_cpu_count", "lease_s", "lease_ends_at"),
        *_columns(BigInteger, "sandboxes", "rewards", nullable=False, server_default="0"),
        *_columns(Float, *_TOTALS, "reward_sum", nullable=False, server_default="0"),
    )
    op.create_table(
        "run_checkpoints",
        Column("team_id", Text, ForeignKey("teams.id"), primary_key=True),
        *_columns(Text, "run", "name", primary_key=True),
        Column("template_id", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("count", Integer),
        Column("members", JSON, nullable=False),
    )
    for name, (table, indexed) in _INDEXES.items():
        op.create_index(name, table, indexed)
    only = column("run").is_not(None)
    for table, rest in _BY_RUN.items():
        op.create_index(f"{table}_by_run", table, ["team_id", "run", *rest], postgresql_where=only, sqlite_where=only)

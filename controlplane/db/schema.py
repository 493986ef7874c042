"""The tables as they are today. Changing one needs a migration. Times are microseconds since the Unix epoch."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    column,
    false,
    true,
)

metadata = MetaData()

SYSTEM_TEAM = "system"
"""Owns the templates that every team may use."""
_BUILT, _UNCONFIRMED = column("build_count") > 0, column("network_unconfirmed").is_(true())
_IN_A_RUN = column("run").is_not(None)


def _team() -> Column[str]:
    return Column("team_id", Text, ForeignKey("teams.id"), nullable=False)


def _size() -> list[Column[int]]:
    return [Column(name, Integer, nullable=False) for name in ("cpu_count", "memory_mb", "disk_mb")]


teams = Table(
    "teams",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, BigInteger) for name in ("max_sandboxes", "max_memory_mb", "max_cpu_count", "max_snapshots")),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("hash", Text, primary_key=True),
    _team(),
    *(Column(name, Text) for name in ("id", "name")),
    *(Column(name, BigInteger) for name in ("created_at", "expires_at")),
)

# What all control planes share and no team owns, such as the certificate authority.
cluster_values = Table(
    "cluster_values", metadata, Column("name", Text, primary_key=True), Column("value", Text, nullable=False)
)

replicas = Table(
    "replicas", metadata, Column("id", Text, primary_key=True), Column("seen_at", BigInteger, nullable=False)
)

hosts = Table(
    "hosts",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text) for name in ("address", "public_key")),
    Column("port", Integer),
    Column("state", Text, nullable=False),
    *(Column(name, Text) for name in ("state_reason", "leaving", "obstacle")),
    Column("watcher_id", Text),
    Column("seen_at", BigInteger),
    Column("facts", JSON(none_as_null=True)),
)

# The last renewal of each host's lease, recorded before the host hears of it. It outlasts the host's removal.
leases = Table(
    "leases",
    metadata,
    Column("host_id", Text, primary_key=True),
    Column("renewal", Text, nullable=False),
    Column("duration_ms", Integer, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    _team(),
    Column("host_id", Text, nullable=False),
    Column("has_memory", Boolean, nullable=False),
    *_size(),
    Column("durable", Boolean, nullable=False, server_default=false()),
    *(Column(name, Text) for name in ("host_class", "disk_format", "base_layer")),
    Column("worker_id", Text, index=True),
    Column("doomed", Boolean, nullable=False, server_default=false()),
    Column("parent_id", Text),
    Index("snapshots_by_host", "host_id", "durable"),
)

templates = Table(
    "templates",
    metadata,
    Column("id", Text, primary_key=True),
    _team(),
    Column("name", Text),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in ("created_at", "updated_at")),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in ("build_count", "spawn_count")),
    Column("last_spawned_at", BigInteger),
    Index("templates_by_name", "team_id", "name", unique=True),
    Index("templates_by_age", "team_id", "created_at", "id"),
    Index("templates_built", "team_id", "created_at", "id", postgresql_where=_BUILT, sqlite_where=_BUILT),
)

# So that the name of a deleted template is not taken for an image's.
former_names = Table(
    "former_names",
    metadata,
    Column("team_id", Text, ForeignKey("teams.id"), primary_key=True),
    Column("name", Text, primary_key=True),
)

template_tags = Table(
    "template_tags",
    metadata,
    Column("template_id", Text, ForeignKey("templates.id"), primary_key=True),
    Column("tag", Text, primary_key=True),
    _team(),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
    Column("sandbox_id", Text, index=True),
    Column("created_at", BigInteger, nullable=False),
    Column("build_id", Text, index=True),
    Index("template_tags_by_age", "team_id", "build_id", "created_at", "snapshot_id"),
)

builds = Table(
    "builds",
    metadata,
    Column("id", Text, primary_key=True),
    _team(),
    # No foreign key: whoever waits for a build must still learn that its template was deleted.
    Column("template_id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("tags", JSON, nullable=False),
    *_size(),
    *(Column(name, Integer) for name in ("max_cpu_count", "max_memory_mb", "min_free_disk_mb")),
    *(Column(name, JSON(none_as_null=True)) for name in ("recipe", "login", "failure")),
    Column("source", Text),
    *(Column(name, Text, index=True) for name in ("image", "pinned")),
    *(Column(name, Text, ForeignKey("snapshots.id"), index=True) for name in ("snapshot_id", "from_snapshot_id")),
    *(Column(name, Integer, nullable=False) for name in ("attempts", "log_count", "job_log_count")),
    *(Column(name, BigInteger, nullable=False) for name in ("created_at", "updated_at")),
    *(Column(name, Text) for name in ("host_id", "worker_id")),
    Index("builds_by_template", "template_id", "created_at", "id"),
    # With the team first, SQLite would take it for counting a team's unfinished builds too.
    Index("builds_by_age", "created_at", "id", "team_id"),
    Index("builds_by_turn", "state", "lane", "created_at", "team_id"),
)

build_logs = Table(
    "build_logs",
    metadata,
    Column("build_id", Text, ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    _team(),
    Column("at", BigInteger, nullable=False),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
)

upload_grants = Table(
    "upload_grants",
    metadata,
    Column("token_hash", Text, primary_key=True),
    _team(),
    Column("key", Text, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
)

sandboxes = Table(
    "sandboxes",
    metadata,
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
    Column("options", JSON, nullable=False, server_default="{}"),
    *(Column(name, Text) for name in ("traffic_token", "end_code", "idempotency_key", "request_digest")),
    Column("expires_at", BigInteger),
    Column("worker_id", Text, index=True),
    # No foreign key, which SQLite cannot add to a table.
    Column("checkpoint_id", Text, index=True),
    *(Column(name, BigInteger) for name in ("checkpointed_at", "rewound_to")),
    Column("rewinds", Integer, nullable=False, server_default="0"),
    *(Column(name, Text) for name in ("root_id", "origin", "source", "base_id", "key_id", "run")),
    Index("sandboxes_by_run", "team_id", "run", "state", postgresql_where=_IN_A_RUN, sqlite_where=_IN_A_RUN),
    Index("sandboxes_unconfirmed", "state", postgresql_where=_UNCONFIRMED, sqlite_where=_UNCONFIRMED),
    Index("sandboxes_by_end_code", "end_code", "state"),
    Index("sandboxes_by_host", "host_id", "state"),
    Index("sandboxes_by_team_state", "team_id", "state"),
    Index("sandboxes_by_expiry", "expires_at"),
    Index("sandboxes_by_idempotency_key", "team_id", "idempotency_key", unique=True),
    Index("sandboxes_by_age", "team_id", "started_at", "id"),
    Index("sandboxes_by_end", "state", "ends_at"),
)

# The metadata again, a row for each pair, since JSON cannot be searched the same way in every database.
sandbox_labels = Table(
    "sandbox_labels",
    metadata,
    Column("sandbox_id", Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    _team(),
    Column("value", Text, nullable=False),
)

# The audit trail. It has no foreign key, since it outlives what it tells of.
events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", BigInteger, nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("kind", "team_id")),
    *(Column(name, Text) for name in ("key_id", "run", "sandbox_id", "parent_id", "root_id", "host_id")),
    Column("duration_ms", Float),
    Column("detail", JSON, nullable=False),
    Index("events_by_team", "team_id", "id"),
    Index("events_by_kind", "team_id", "kind", "id"),
    Index("events_by_sandbox", "team_id", "sandbox_id", "id"),
    Index("events_by_root", "team_id", "root_id", "id"),
    Index("events_by_run", "team_id", "run", "id", postgresql_where=_IN_A_RUN, sqlite_where=_IN_A_RUN),
    sqlite_autoincrement=True,  # Or an id would be given out again once the table had been empty.
)

# How far each host's journal has been copied into `events`.
journals = Table(
    "journals", metadata, Column("host_id", Text, primary_key=True), Column("position", BigInteger, nullable=False)
)

_TOTALS = ("seconds", "cpu_seconds", "memory_mb_seconds")

lineage = Table(
    "lineage",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("team_id", "root_id", "origin", "state", "host_id")),
    *(Column(name, Text) for name in ("parent_id", "source", "key_id", "run", "end_code")),
    *(Column(name, Integer, nullable=False) for name in ("cpu_count", "memory_mb")),
    Column("created_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, index=True),
    Column("running_since", BigInteger),
    *(Column(name, Float, nullable=False) for name in _TOTALS),
    Column("reward", Float),
    Column("labels", JSON, nullable=False),
    Index("lineage_by_state", "team_id", "state", "created_at", "sandbox_id"),
    Index("lineage_by_parent", "team_id", "parent_id", "created_at", "sandbox_id"),
    Index(
        "lineage_by_run",
        "team_id",
        "run",
        "created_at",
        "sandbox_id",
        postgresql_where=_IN_A_RUN,
        sqlite_where=_IN_A_RUN,
    ),
)

runs = Table(
    "runs",
    metadata,
    Column("team_id", Text, ForeignKey("teams.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("created_at", BigInteger, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("state", "on_expiry")),
    Column("closing", Text, index=True),
    *(Column(name, BigInteger) for name in ("max_sandboxes", "max_memory_mb", "max_cpu_count", "lease_s")),
    Column("lease_ends_at", BigInteger, index=True),
    # The totals of those of its sandboxes that `lineage` has forgotten.
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in ("sandboxes", "rewards")),
    *(Column(name, Float, nullable=False, server_default="0") for name in (*_TOTALS, "reward_sum")),
    Index("runs_by_age", "team_id", "created_at", "name"),
)

# Its snapshots are the tags of one nameless template.
run_checkpoints = Table(
    "run_checkpoints",
    metadata,
    Column("team_id", Text, ForeignKey("teams.id"), primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("run", "name")),
    Column("template_id", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("count", Integer),
    Column("members", JSON, nullable=False),
)

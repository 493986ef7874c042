"""What the measures are held against."""

from dataclasses import dataclass
from typing import Literal

from ramet.cli.bench.titles import REQUESTS


@dataclass(frozen=True)
class Target:
    title: str
    measure: str
    over: str | None
    at_most: float | None = None
    at_least: float | None = None
    at: Literal["p50", "p99"] = "p50"


_STARTS = (
    ("create / bare restore, both started ahead", "create_ms", "bare_restore_ahead_ms"),
    ("create / bare load", "create_ms", "bare_load_ms"),
    ("create / bare restore, neither started ahead", "create_empty_pool_ms", "bare_restore_ms"),
    ("resume / bare restore", "resume_ms", "bare_resume_ms"),
)


def targets_for(engine: str | None) -> tuple[Target, ...]:
    return (
        Target("cold boot / create", "cold_boot_ms", "create_ms", at_least=10),
        *(Target(*start, at_most=1.2) for start in _STARTS),
        *(Target(*start, at_most=1.5, at="p99") for start in _STARTS),
        Target("fork of 16 / 16 bare restores", "fork_16_ms", "bare_16_restores_ms", at_most=1.5),
        Target("the stock way / fork of 16", "stock_fork_16_ms", "fork_16_large_ms", at_least=10),
        Target("parent's stop / two copies and a device save", "stop_512m_ms", "stop_allowed_ms", at_most=1),
        Target("parent's stop, 4 GiB / 512 MiB", "stop_4g_ms", "stop_512m_ms", at_most=1.5),
        Target("parent's stop, writing / idle", "stop_writing_ms", "stop_512m_ms", at_most=2),
        Target("second snapshot, MiB", "second_snapshot_mib", None, at_most=32),
        Target("create, deep / depth 1", "create_deep_ms", "create_shallow_ms", at_most=1.5),
        Target("disk reads, deep / depth 1", "read_deep_ms", "read_shallow_ms", at_most=1.5),
        Target("server time for a command, ms", "command_cpu_ms", None, at_most=2),
        Target("upload / bare channel", "upload_mib_per_s", "bare_upload_mib_per_s", at_least=0.8),
        Target("download / bare channel", "download_mib_per_s", "bare_download_mib_per_s", at_least=0.8),
        *(
            Target(f"{cost} at ten times the {what}", f"{what}_10x_{unit}", f"{what}_1x_{unit}", at_most=10)
            for what in ("sandboxes", "files", "output")
            for cost, unit in (("time", "ms"), ("memory", "mib"))
        ),
        Target("host memory for each fork, MiB", "forks_mib", None, at_most=8 if engine == "firecracker" else 24),
        Target("host memory, four to a snapshot / forks", "snapshots_mib", "forks_mib", at_most=2),
        Target("host memory, in a tree / forks", "tree_mib", "forks_mib", at_most=2),
        Target("agent's CPU with a crowd idle, %", "agent_idle_percent", None, at_most=2),
        Target("agent's memory for each sandbox, KiB", "agent_each_kib", None, at_most=256),
        Target("freed memory back in 10 s, %", "returned_percent", None, at_least=90),
        Target("fetched by a cold host / image", "first_cold_start_mib", "image_stored_mib", at_most=0.1),
        Target("store requests, 100 cold creates / one", "many_cold_starts_requests", "one_cold_start_requests", 1.2),
        *(
            Target(f"{what}, many / few on record", f"api_{name}_many_ms", f"api_{name}_few_ms", at_most=1.5)
            for name, what in REQUESTS.items()
        ),
        Target("placements per second and core", "placements_cpu_per_s", None, at_least=300),
    )

"""What each measure is called. One whose title is indented belongs with the one above it, and has its unit."""


def _of_memory(name: str, title: str) -> dict[str, str]:
    parts = {"private": "private memory", "cache": "page cache", "kernel": "page tables and the kernel's own"}
    return {f"{name}_mib": title} | {f"{name}_{part}_mib": f"  of that, {what}" for part, what in parts.items()}


def _of_growth(name: str, work: str) -> dict[str, str]:
    return {
        f"{name}_10x_ms": f"time to {work}",
        f"{name}_1x_ms": "  for a tenth of that",
        f"{name}_10x_mib": f"the services' memory to {work}",
        f"{name}_1x_mib": "  for a tenth of that",
    }


MEASURES = {
    "create_ms": "create, to the first command's result",
    "bare_restore_ahead_ms": "  bare restore, started ahead",
    "bare_load_ms": "  bare load, into a running process with its disk open",
    "create_empty_pool_ms": "create with an empty warm pool",
    "bare_restore_ms": "  bare restore",
    "cold_boot_ms": "cold boot",
    "pause_ms": "pause",
    "resume_ms": "resume, to the first command's result",
    "bare_resume_ms": "  bare restore of a like pause",
    "fork_16_ms": "fork of 16, to all 16 answering",
    "bare_16_restores_ms": "  16 bare restores at once",
    "fork_16_large_ms": "fork of 16, 2 GiB VM",
    "stock_fork_16_ms": "  the engine's stock way",
    "stop_512m_ms": "parent's stop, 16 MiB dirty",
    "stop_4g_ms": "  of a 4 GiB VM",
    "stop_writing_ms": "  while it writes to disk flat out",
    "stop_allowed_ms": "  two copies of 16 MiB and a device save",
    "bare_copy_ms": "  one copy of 16 MiB",
    "bare_device_save_ms": "  the engine's device save",
    "second_snapshot_mib": "second snapshot after writing 16 MiB",
    "create_deep_ms": "create at the end of a line of forks",
    "create_shallow_ms": "  at depth 1",
    "read_deep_ms": "reading 64 MiB at the end of that line",
    "read_shallow_ms": "  at depth 1",
    "command_ms": "a command",
    "bare_command_ms": "  on the bare guest channel",
    "command_cpu_ms": "  the services' CPU time",
    "commands_cpu_per_s": "commands, for each core of the services",
    "commands_agent_per_s": "  for the one core of the agent's own process",
    "upload_mib_per_s": "upload",
    "bare_upload_mib_per_s": "  on the bare guest channel",
    "upload_cpu_mib_per_s": "  for each core of the services",
    "upload_agent_mib_per_s": "  for the one core of the agent's own process",
    "download_mib_per_s": "download",
    "bare_download_mib_per_s": "  on the bare guest channel",
    "download_cpu_mib_per_s": "  for each core of the services",
    "download_agent_mib_per_s": "  for the one core of the agent's own process",
    "port_mib_per_s": "download from a server in the sandbox",
    "port_cpu_mib_per_s": "  for each core of the services",
    "port_agent_mib_per_s": "  for the one core of the agent's own process",
    **_of_growth("sandboxes", "start a crowd of sandboxes"),
    **_of_growth("files", "write and list 1,000 files"),
    **_of_growth("output", "take 20 MiB of output"),
    **_of_memory("forks", "host memory for each of a crowd of forks"),
    "idle_child_mib": "  before they ran a shell command",
    **_of_memory("snapshots", "the same, four to a snapshot"),
    **_of_memory("tree", "the same, in a tree of depth 10"),
    "agent_idle_percent": "agent's share of a core, with a crowd idle",
    "agent_each_kib": "agent's memory for each sandbox",
    "returned_percent": "memory back 10 s after a guest frees 1 GiB",
    "rollouts_per_h": "rollouts",
    "rollout_start_ms": "a rollout's start, to its first command's result",
    "training_memory_mib": "most memory in use during the rollouts",
    "training_disk_mib": "most disk in use, but for the store",
    "training_store_mib": "  the store, with the catalogue",
}
STORE_MEASURES = {
    "first_cold_start_mib": "fetched by a cold host, to the first command's result",
    "later_cold_start_mib": "  by the next, which has the first one's trace",
    "image_stored_mib": "  the image, as stored",
    "many_cold_starts_requests": "store requests for 100 cold creates at once",
    "one_cold_start_requests": "  for one",
}
REQUESTS = {"create": "create", "get": "get", "list": "page of sandboxes", "snapshots": "page of snapshots"}
CLUSTER_MEASURES = {
    f"api_{name}_{size}_ms": title
    for name, what in REQUESTS.items()
    for size, title in (("many", f"{what}, with many on record"), ("few", "  with few"))
} | {
    "placements_cpu_per_s": "placements, by the control plane's CPU time",
    "placements_clock_per_s": "  by the clock",
    "creates_cpu_per_s": "whole creates, by the control plane's CPU time",
    "creates_clock_per_s": "  by the clock",
}
TITLES = MEASURES | STORE_MEASURES | CLUSTER_MEASURES

_UNITS = {
    "mib_per_s": "MiB/s",
    "per_s": "/s",
    "per_h": "/h",
    "ms": "ms",
    "mib": "MiB",
    "kib": "KiB",
    "percent": "%",
    "requests": "requests",
}


def unit_of(measure: str) -> str:
    return next(unit for ending, unit in _UNITS.items() if measure.endswith(f"_{ending}"))

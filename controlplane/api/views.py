"""Response bodies. The SDK needs required fields even when null, and optional ones left out rather than null."""

from datetime import UTC, datetime, timedelta
from typing import Any

from controlplane.db.catalogue import Tagged
from controlplane.db.sandboxes import SandboxRow
from controlplane.states import SHOWN_AS
from ramet.network_policy import NetworkPolicy

Json = dict[str, Any]

# The SDK gates its calls on this. At an older version it would tell users to rebuild their template, where we can
# name the feature that is missing.
ENVD_VERSION = "0.6.4"
UNIX_EPOCH = datetime.fromtimestamp(0, UTC)


def _time(microseconds: int) -> str:
    return f"{UNIX_EPOCH + timedelta(microseconds=microseconds):%Y-%m-%dT%H:%M:%S.%fZ}"


def _identity(row: SandboxRow) -> Json:
    alias = {"alias": row.template_name} if row.template_name else {}
    return {
        "sandboxID": row.id,
        "templateID": row.template_id,
        "clientID": row.host_id,
        "envdVersion": ENVD_VERSION,
    } | alias


def connection(row: SandboxRow, domain: str) -> Json:
    # Without a domain the SDK would send sandbox traffic, token included, to E2B's cloud.
    return _identity(row) | {"domain": domain, "envdAccessToken": row.access_token}


def listed(row: SandboxRow) -> Json:
    return _identity(row) | {
        "state": SHOWN_AS[row.state],
        "startedAt": _time(row.started_at),
        "endAt": _time(row.ends_at),
        "cpuCount": row.cpu_count,
        "memoryMB": row.memory_mb,
        "diskSizeMB": row.disk_mb,
        "metadata": row.metadata,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _network(policy: NetworkPolicy) -> Json:
    lists = {
        name: list(entries)
        for name, entries in (("allowOut", policy.allow_out), ("denyOut", policy.deny_out))
        if entries
    }
    return {"allowInternetAccess": policy.allow_internet_access} | ({"network": lists} if lists else {})


def detail(row: SandboxRow, domain: str) -> Json:
    lifecycle = {"lifecycle": {"autoResume": False, "onTimeout": "kill"}}
    return listed(row) | connection(row, domain) | _network(row.network) | lifecycle


def snapshot(tagged: Tagged) -> Json:
    return {"snapshotID": tagged.full_name, "names": [tagged.full_name] if tagged.name else []}

"""Response bodies. The SDK needs required fields even when null, and optional ones left out rather than null."""

from typing import Any

from controlplane.db.catalogue import Tagged
from controlplane.db.database import moment
from controlplane.db.sandbox_row import SandboxRow

Json = dict[str, Any]

# The SDK gates its calls on this.
ENVD_VERSION = "0.6.4"


def timestamp(microseconds: int) -> str:
    return f"{moment(microseconds):%Y-%m-%dT%H:%M:%S.%fZ}"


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
    tokens = {"envdAccessToken": row.access_token, "trafficAccessToken": row.traffic_token}
    return _identity(row) | {"domain": domain} | {name: token for name, token in tokens.items() if token}


def _rewinds(row: SandboxRow) -> Json:
    """The SDKs drop the fields that they do not know, but show metadata."""
    if not row.rewinds or row.rewound_to is None:
        return {}
    return {"ramet.rewinds": str(row.rewinds), "ramet.rewound_to": timestamp(row.rewound_to)}


def listed(row: SandboxRow) -> Json:
    return _identity(row) | {
        "state": row.shown_as,
        "startedAt": timestamp(row.started_at),
        "endAt": timestamp(row.ends_at),
        "cpuCount": row.cpu_count,
        "memoryMB": row.memory_mb,
        "diskSizeMB": row.disk_mb,
        "metadata": row.metadata | _rewinds(row),
        "pausedRetentionSeconds": row.options.retention_s,
        "expiresAt": row.expires_at and timestamp(row.expires_at),
    }


def _network(row: SandboxRow) -> Json:
    policy, options = row.network, row.options
    given = {
        "allowOut": policy.allow_out,
        "denyOut": policy.deny_out,
        "maskRequestHost": options.mask_host,
        "httpsPorts": options.https_ports,
    }
    return (
        {"allowPublicTraffic": options.public_traffic, "exposeLocalhostPorts": options.expose_localhost}
        | {name: value for name, value in given.items() if value}
        | ({} if policy.dns_servers is None else {"dnsServers": policy.dns_servers})
    )


def detail(row: SandboxRow, domain: str) -> Json:
    on_timeout = "pause" if row.options.pause_on_timeout else "kill"
    settings = {
        "allowInternetAccess": row.network.allow_internet_access,
        "network": _network(row),
        "lifecycle": {"autoResume": row.options.resume_on_traffic, "onTimeout": on_timeout},
        "rametRewinds": row.rewinds,
    }
    return listed(row) | connection(row, domain) | settings


def snapshot(tagged: Tagged) -> Json:
    return {"snapshotID": tagged.full_name, "names": [tagged.full_name] if tagged.name else []}

"""`ramet fleet status`: each machine as it sees itself, and as the control plane sees it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ramet.cli.fleet.hosts import CONTROL, SANDBOX, Failed, Host, Unreachable
from ramet.cli.fleet.parallel import Fleet, complain, describe, exit_status, printable
from ramet.cli.fleet.session import Session, failure
from ramet.cli.output import print_table

FULL_PERCENT = 90
_UNITS_OF_PART = {
    CONTROL: ["ramet-controlplane"],
    SANDBOX: ["ramet-hostagent", "ramet-layers"],
    "postgresql": ["postgresql"],
    "s3": ["ramet-s3"],
    "nfs": ["nfs-server"],
    "balancer": ["haproxy"],
    "monitoring": ["prometheus"],
}
_UNITS_OF_SINGLE_HOST = ["ramet-controlplane", "ramet-hostagent"]
# These count only where they are enabled. postgresql.service stays active when the server in postgresql@ has failed.
_OPTIONAL_UNITS = "ramet-layers ramet-kvm ramet-hardening overlaybd-tcmu prometheus-node-exporter 'postgresql@*'"
# Local filesystems only, since df would hang on an NFS server that is away.
_PROBE = """
echo "release=$(readlink /opt/ramet/current)"
echo "load=$(cut -d' ' -f1 /proc/loadavg)"
sed -n 's/^\\(MemTotal\\|MemAvailable\\): *\\([0-9]*\\).*/\\1=\\2/p' /proc/meminfo
df --local --type=ext4 --type=xfs --type=btrfs --type=zfs --output=pcent,target 2>/dev/null |
    sed -n 's/^ *\\([0-9]*\\)% \\(.*\\)/disk:\\2=\\1/p'
echo
systemctl show --property=Id,LoadState,ActiveState,UnitFileState {units}
"""


@dataclass
class Report:
    host: str
    parts: tuple[str, ...]
    reachable: bool = True
    release: str | None = None
    load: float | None = None
    memory_percent: int | None = None
    disk_percent: dict[str, int] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    state: str | None = None
    sandboxes: int | None = None
    problems: list[str] = field(default_factory=list)


def _examine(session: Session) -> Report:
    host = session.host
    own = [unit for part in host.parts for unit in _UNITS_OF_PART.get(part, [])]
    needed = ["ramet-firewall", *(own if host.parts else _UNITS_OF_SINGLE_HOST)]
    ran = session.run(_PROBE.format(units=f"{' '.join(needed)} {_OPTIONAL_UNITS}"), sudo=False)
    if ran.status != 0:
        raise failure(ran)
    blocks = ran.stdout.split("\n\n")
    facts, *units = (dict(line.rpartition("=")[::2] for line in block.splitlines()) for block in blocks if "=" in block)
    report = Report(
        host.name,
        host.parts,
        release=facts["release"].rpartition("/")[2] or None,
        load=float(facts["load"]),
        memory_percent=round(100 - 100 * int(facts["MemAvailable"]) / int(facts["MemTotal"])),
        disk_percent={key.removeprefix("disk:"): int(used) for key, used in facts.items() if key.startswith("disk:")},
    )
    for unit in units:
        name = unit["Id"].removesuffix(".service")
        if name in needed or unit.get("UnitFileState", "").startswith("enabled"):
            report.units[name] = "not installed" if unit["LoadState"] == "not-found" else unit["ActiveState"]
    report.problems += [f"{name} is {state}" for name, state in report.units.items() if state != "active"]
    report.problems += [f"{path} is {used}% full" for path, used in report.disk_percent.items() if used >= FULL_PERCENT]
    return report


def _add_clusters_view(report: Report, listed: dict[str, Any] | None) -> None:
    if listed is None:
        report.problems.append("it has not joined the cluster")
        return
    report.state, report.sandboxes = listed["state"], listed["sandboxes"]
    if not listed["answers"]:
        report.problems.append("the cluster does not hear from it")


def _cells(report: Report) -> list[str]:
    figures = (report.state, report.sandboxes, report.load, report.memory_percent)
    fullest = max(report.disk_percent.values(), default=None)
    shown = ["-" if value is None else str(value) for value in (report.release, *figures, fullest)]
    return [report.host, ",".join(report.parts) or "single", *shown, printable("; ".join(report.problems)) or "none"]


def show_status(fleet: Fleet, as_json: bool) -> int:
    reports: dict[Host, Report] = {}
    failures = []
    for host, outcome in fleet.visit(_examine):
        if isinstance(outcome, Failed):
            failures.append(outcome)
            outcome = Report(host.name, host.parts, not isinstance(outcome, Unreachable), problems=[describe(outcome)])
        reports[host] = outcome
    if agents := [host for host in fleet.chosen if SANDBOX in host.parts]:
        try:
            _, listing = fleet.on_a_control_host("ramet host list --json")
        except Failed as unknown:
            failures.append(unknown)
            complain("The cluster's list of hosts is", Unreachable(unknown))
        else:
            listed = {entry["id"]: entry for entry in map(json.loads, listing.splitlines())}
            for host in agents:
                _add_clusters_view(reports[host], listed.get(host.name))
    ordered = [reports[host] for host in fleet.chosen]
    if as_json:
        print(*(json.dumps(asdict(report)) for report in ordered), sep="\n")
    else:
        headings = ["HOST", "PARTS", "RELEASE", "STATE", "SANDBOXES", "LOAD", "MEMORY %", "DISK %", "PROBLEMS"]
        print_table([headings, *map(_cells, ordered)])
    return exit_status([*failures, *(Failed(problem) for report in ordered for problem in report.problems)])

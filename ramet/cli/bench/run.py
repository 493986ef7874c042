"""Which parts are measured, on what, and where their report goes."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path

from hostagent import host, parts
from hostagent.network.plan import Plan
from hostagent.snapshots.manifest import Manifest
from ramet.cli.bench import cluster, density, forks, growth, page, report, starts, stops, traffic, training
from ramet.cli.bench.baseline import open_baseline
from ramet.cli.bench.elsewhere import Elsewhere
from ramet.cli.bench.groups import OF_A_CLUSTER, OF_ANY_SERVICE, OF_ONE_HOST, Group
from ramet.cli.bench.report import Results
from ramet.cli.bench.service import own_settings, runs_as_two_services, serving
from ramet.cli.bench.session import Inside, Scale, Session
from ramet.cli.up import prepare
from ramet.config import Settings
from ramet.errors import RametError, SetupError
from ramet.progress import console

MAX_CAUSE_CHARACTERS = 300

_MEASURED_BY: dict[Group, Callable[[Session], None]] = {
    Group.CREATE: starts.creates,
    Group.BOOT: starts.cold_boots,
    Group.PAUSE: starts.pauses,
    Group.FORK: forks.forks,
    Group.STOCK_FORK: forks.against_the_stock_way,
    Group.STOP: stops.stops,
    Group.SNAPSHOT: forks.snapshot_sizes,
    Group.DEPTH: forks.depths,
    Group.COMMAND: traffic.commands,
    Group.FILES: traffic.files,
    Group.GROWTH: growth.growth,
    Group.MEMORY: density.memory,
    Group.BALLOON: density.balloon,
    Group.EMPTY_POOL: starts.creates_with_empty_pool,
    Group.TRAINING: training.training,
}


def _in_a_line(error: Exception) -> str:
    """It may quote whatever another service has said."""
    text = "".join(each if each.isprintable() else " " for each in f"{type(error).__name__}: {error}")
    return text[:MAX_CAUSE_CHARACTERS]


def _measure(session: Session, groups: Iterable[Group]) -> list[Group]:
    """Returns those that failed. A service may lack forks or builds, and one failure must not cost all results."""
    try:
        session.time_a_create()  # The SDK's first call loads modules and opens connections.
    except Exception as error:
        raise RametError(f"Cannot run a command in a sandbox of {session.template}. {_in_a_line(error)}") from None
    failed = []
    for group in sorted(groups, key=list(Group).index):
        try:
            _MEASURED_BY[group](session)
        except Exception as error:
            session.results.unmeasured[group] = _in_a_line(error)
            console.print(f"The part {group} failed. {_in_a_line(error)}")
            failed.append(group)
    return failed


def _describe(settings: Settings, booted: Manifest) -> dict[str, object]:
    assert booted.memory is not None
    host_class = booted.memory.host_class
    return {
        "cpu": f"{os.cpu_count()} x {host_class.cpu_model}",
        "memory_mib": host.memory_mb("MemTotal"),
        "host_kernel": host_class.host_kernel,
        "engine": f"{host_class.engine.name} {host_class.engine.version} ({host_class.engine.accelerator})",
        "guest_kernel": host_class.guest_kernel,
        "disks": settings.disks,
        "uplink": settings.uplink,
        "processes": "control plane and host agent" if runs_as_two_services(settings) else "ramet up",
    }


def _check_pool(settings: Settings, address_pool: str) -> None:
    try:
        overlaps = IPv4Network(address_pool).overlaps(Plan.from_settings(settings).pool)
    except ValueError as error:
        raise SetupError(f"--address-pool {address_pool}: {error}.") from None
    if overlaps and settings.uplink == "veth":
        raise SetupError(f"{address_pool} overlaps RAMET_ADDRESS_POOL. Give the benchmark another --address-pool.")


def _on_one_host(
    settings: Settings, results: Results, scale: Scale, groups: frozenset[Group], address_pool: str
) -> list[Group]:
    parts.check_combination(settings)
    _check_pool(settings, address_pool)
    prepare(settings)
    apart: dict[Group, dict[str, object]] = {
        Group.EMPTY_POOL: {"warm_pool": 0},
        Group.TRAINING: training.small_caches(scale),
    }
    by_settings = [
        (groups.difference(apart), dict[str, object](warm_pool=max(1, settings.warm_pool))),
        *((groups & {group}, changes) for group, changes in apart.items()),
    ]
    failed = []
    # Inside the configured home, since its filesystem decides much of what a capture and a restore cost.
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=settings.home) as name:
        usual = own_settings(settings, Path(name, "home"), address_pool)
        for chosen, changes in by_settings:
            if chosen:
                own = usual.model_copy(update=changes)
                with serving(own) as service, open_baseline(own, Path(tempfile.mkdtemp(dir=name))) as baseline:
                    inside = Inside(service, baseline, service.booted_base())
                    results.machine |= _describe(own, inside.booted) | {"workers": len(service.workers)}
                    failed += _measure(Session(results, scale, inside), chosen)
    return failed


@dataclass(frozen=True)
class Output:
    as_json: bool
    directory: Path | None
    compared: Sequence[Path]

    def prepare(self) -> dict[str, report.Report]:
        """Refuses before any time is spent. Returns the runs to compare with."""
        if self.compared and not self.directory:
            raise SetupError("--compare adds to the plots that --output writes. Give --output a directory.")
        earlier = {str(path): report.load(path) for path in self.compared}
        if self.directory:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.directory).close()
            except OSError as error:
                raise SetupError(f"Cannot write to --output {self.directory}: {error.strerror}.") from None
            if (self.directory / "results.json").exists():
                raise SetupError(f"{self.directory} holds the results of a run. Give --output another directory.")
        return earlier

    def write(self, made: report.Report, earlier: dict[str, report.Report]) -> None:
        if self.as_json:
            print(made.model_dump_json(indent=2))
        else:
            made.print_tables()
        if self.directory:
            (self.directory / "results.json").write_text(made.model_dump_json(indent=2), encoding="utf-8")
            (self.directory / "report.html").write_text(page.render({"this run": made} | earlier), encoding="utf-8")
            console.print(f"The plots are in {self.directory / 'report.html'}.")


def bench(settings: Settings, scale: Scale, groups: Collection[Group], address_pool: str, output: Output) -> None:
    earlier, results, failed = output.prepare(), Results(settings.engine), []
    if of_a_cluster := OF_A_CLUSTER.intersection(groups):
        results.machine |= cluster.check(settings, of_a_cluster)
    if of_one_host := OF_ONE_HOST.intersection(groups):
        failed = _on_one_host(settings, results, scale, of_one_host, address_pool)
    cluster.measure(settings, of_a_cluster, results, scale.rounds)
    results.machine |= vars(scale)
    output.write(results.report(), earlier)
    if failed:
        raise RametError(f"These parts failed: {', '.join(failed)}.")


def bench_elsewhere(service: Elsewhere, scale: Scale, groups: Collection[Group], output: Output) -> None:
    if unfit := sorted(set(groups) - OF_ANY_SERVICE):
        fit = ", ".join(group for group in Group if group in OF_ANY_SERVICE)
        raise SetupError(f"The part {unfit[0]} needs more than the SDK can see. With --url, choose among: {fit}.")
    earlier, results = output.prepare(), Results(None)
    results.machine |= service.choose() | vars(scale)
    failed = _measure(Session(results, scale, None, service.template), groups)
    output.write(results.report(), earlier)
    if len(failed) == len(groups):
        raise RametError("No part could be measured.")

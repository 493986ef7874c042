"""The order of the measurements. Each of Ramet's samples is taken next to one of its baseline."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from e2b import Sandbox

from hostagent import host
from ramet.cli.bench import measures
from ramet.cli.bench.baseline import Baseline, stored_manifests
from ramet.cli.bench.report import Results
from ramet.cli.bench.service import Service, serving
from ramet.cli.up import prepare
from ramet.config import Settings
from ramet.progress import step


def _rounds(title: str, count: int, service: Service) -> Iterator[None]:
    with step(title) as show:
        for number in range(count):
            show(f"{number + 1} of {count}")
            service.settle()
            yield


def _creates(service: Service, scratch: Path, results: Results, rounds: int, few: int) -> Baseline:
    measures.create()  # The SDK's first call loads modules and opens connections.
    while not (booted := [manifest for manifest in stored_manifests(service.home) if manifest.memory]):
        service.settle()
    assert booted[0].memory is not None
    host_class = booted[0].memory.host_class
    results.machine = {
        "cpu": f"{os.cpu_count()} x {host_class.cpu_model}",
        "memory_mib": host.memory_mb("MemTotal"),
        "host_kernel": host_class.host_kernel,
        "engine": f"{host_class.engine.name} {host_class.engine.version} ({host_class.engine.accelerator})",
        "guest_kernel": host_class.guest_kernel,
    }
    baseline = Baseline(service.home, booted[0], scratch)
    for _ in _rounds("Creates", rounds, service):
        results.add("bare_restore_ahead_ms", asyncio.run(baseline.restore_started_ahead()))
        service.settle()
        results.add("create_ms", measures.create())
    for _ in _rounds("Cold boots", few, service):
        results.add("cold_boot_ms", asyncio.run(baseline.cold_boot()))
    return baseline


def _forks(service: Service, scratch: Path, results: Results, few: int) -> None:
    with Sandbox.create(timeout=measures.LIFETIME_S) as parent:
        parent.commands.run("head -c 4M /dev/urandom > state")
        known = {manifest.id for manifest in stored_manifests(service.home)}
        with Sandbox.create(parent.create_snapshot().snapshot_id, timeout=measures.LIFETIME_S):
            (manifest,) = (manifest for manifest in stored_manifests(service.home) if manifest.id not in known)
            baseline = Baseline(service.home, manifest, scratch)
            for _ in _rounds("Forks", few, service):
                results.add("bare_16_restores_ms", asyncio.run(baseline.restore(measures.CHILDREN)))
                results.add("fork_16_ms", measures.fork(parent))
        for _ in _rounds("Memory of children", min(few, 3), service):
            idle_mb, used_mb = measures.child_memory_mb(service, parent)
            results.add("idle_child_mib", idle_mb)
            results.add("used_child_mib", used_mb)


def _captures(service: Service, results: Results, rounds: int, few: int) -> None:
    lifetime = measures.LIFETIME_S
    with Sandbox.create(timeout=lifetime) as small, Sandbox.create(timeout=lifetime, memory_mb=4096) as large:
        witnesses = {"stop_512m_ms": measures.StopWitness(small), "stop_4g_ms": measures.StopWitness(large)}
        for _ in _rounds("Parents' stops", max(1, rounds // 2), service):
            for name, witness in witnesses.items():
                results.add(name, witness.measure())
                service.settle()
    for _ in _rounds("Snapshot sizes", min(few, 3), service):
        results.add("second_snapshot_mib", measures.second_snapshot_mb(service))


def bench(settings: Settings, rounds: int, *, as_json: bool) -> None:
    prepare(settings)
    results, few = Results(), max(1, rounds // 6)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=settings.cache) as name:
        home, scratch = Path(name, "home"), Path(name, "scratch")
        home.mkdir()
        with serving(settings, home, warm_pool=max(1, settings.warm_pool)) as service:
            baseline = _creates(service, scratch, results, rounds, few)
            _forks(service, scratch, results, few)
            _captures(service, results, rounds, few)
        with serving(settings, home, warm_pool=0) as service:
            measures.create()
            for _ in _rounds("Creates with an empty pool", rounds, service):
                results.add("bare_restore_ms", asyncio.run(baseline.restore(1)))
                results.add("create_empty_pool_ms", measures.create())
    if as_json:
        results.print_json()
    else:
        results.print_tables()

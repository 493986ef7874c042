"""What this host tells the scheduler of itself and of its snapshots."""

from collections import OrderedDict

from hostagent.admission import Admission
from hostagent.cpus import IdleCpus
from hostagent.engines.base import Engine
from hostagent.snapshots.manifest import HostClass, Manifest
from ramet.config import Settings
from ramet.release import release
from ramet.wire import Abilities, HostFacts, SnapshotStatus

MAX_HOLDS = 64
"""Every control plane reads every host's list, so it has to be short."""


def base_layer(manifest: Manifest) -> str:
    """A container image's top layer, or else the bottom one. Neither is ever squashed away."""
    layers = manifest.disk.layers
    return next((layer.id for layer in reversed(layers) if layer.shared), layers[0].id)


def abilities(settings: Settings, engine: Engine, here: HostClass) -> Abilities:
    own, *others = traits = engine.restorable(here)
    return Abilities(
        host_class=own, also_restores=tuple(others), disk_format=settings.disks, release=release(), traits=traits
    )


class Reporter:
    def __init__(self, settings: Settings, engine: Engine, host_class: HostClass) -> None:
        self._settings, self._engine = settings, engine
        self._abilities = abilities(settings, engine, host_class).model_dump()
        self._idle = IdleCpus()
        self._holds = OrderedDict[str, None]()  # Least recently used first, as in the caches that it stands for.

    def note(self, manifest: Manifest) -> None:
        """The host has just started, captured or prefetched this snapshot."""
        for name in (base_layer(manifest), manifest.id):
            self._holds[name] = None
            self._holds.move_to_end(name)
        while len(self._holds) > MAX_HOLDS:
            self._holds.popitem(last=False)

    def forget(self, snapshot_id: str) -> None:
        self._holds.pop(snapshot_id, None)

    def status(self, manifest: Manifest, durable: bool) -> SnapshotStatus:
        return SnapshotStatus(
            durable=durable,
            host_class=self._engine.class_key(manifest.memory.host_class) if manifest.memory else None,
            disk_format=manifest.disk.format,
            base_layer=base_layer(manifest),
        )

    def facts(self, admission: Admission) -> HostFacts:
        return HostFacts(
            **self._abilities,
            cpu_count=self._idle.count,
            idle_cpus=self._idle.lately(),
            memory_mb=admission.total_mb,
            promisable_mb=admission.promisable_mb,
            promised_mb=admission.promised_mb,
            spare_mb=admission.spare_mb(),
            max_sandboxes=self._settings.max_sandboxes,
            sandbox_count=admission.sandbox_count,
            holds=tuple(reversed(self._holds)),
        )

"""Makes paused machines out of snapshots, and takes over those of an earlier agent."""

from hostagent import classes
from hostagent.berths import Berths
from hostagent.engines.base import Engine, VmSpec
from hostagent.guest.kernel import BootFiles
from hostagent.machine import Machine, MachineRecord, RootDisk
from hostagent.network.base import Network, Slot
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import HostClass, Manifest
from hostagent.storage import Storage
from hostagent.turns import Turns
from ramet.errors import IncompatibleHost, SandboxGone
from ramet.network_policy import NetworkPolicy
from ramet.tasks import Quiet
from ramet.telemetry.phases import lap
from ramet.wire import Resources

QUIET_S = 0.4


class Launcher:
    def __init__(self, engine: Engine, network: Network, storage: Storage, boot_files: BootFiles, spares: int) -> None:
        self._engine, self._storage, self._boot_files = engine, storage, boot_files
        self.network = network
        self.quiet = network.quiet = Quiet(QUIET_S)
        """Pools are refilled only then, or they would compete with a start and with the sandbox's first command."""
        self.berths = Berths(engine, network, spares, self.quiet)
        self.turns = Turns()
        """For the steps of a start that need only CPU and have a deadline."""
        self.host_class = classes.this_host(engine.identity, boot_files.kernel_release, boot_files.guestd_digest)

    async def boot(self, manifest: Manifest, resources: Resources) -> Machine:
        self._check_disk_format(manifest)
        return await self._launch(manifest.model_copy(update={"memory": None}), resources, self.host_class, None)

    async def restore(self, manifest: Manifest, *, borrowed_slot: Slot | None = None) -> Machine:
        assert manifest.memory is not None
        self._check_disk_format(manifest)
        captured_on = manifest.memory.host_class
        if obstacle := self._engine.obstacle(captured_on, self.host_class):
            raise IncompatibleHost(
                f"Cannot restore the memory of snapshot {manifest.id} on this host: {obstacle}. Its files are whole. "
                'To boot from them, connect with on_resume="reboot", or create with metadata={"ramet.boot": "disk"}.'
            )
        # The guest goes on running the kernel and the guestd that are in its memory.
        kept = captured_on.model_dump(include={"guest_kernel", "guestd", "guest_protocol"})
        host_class = self.host_class.model_copy(update=kept | {"engine": self._engine.successor(captured_on.engine)})
        return await self._launch(manifest, manifest.resources, host_class, borrowed_slot)

    def _check_disk_format(self, manifest: Manifest) -> None:
        if manifest.disk.format != self._storage.disks.format:
            raise IncompatibleHost(
                f"Snapshot {manifest.id} has {manifest.disk.format} layers, and this host uses "
                f"{self._storage.disks.format}. It is whole, and opens with RAMET_DISKS={manifest.disk.format}."
            )

    async def _launch(
        self, manifest: Manifest, resources: Resources, host_class: HostClass, slot: Slot | None
    ) -> Machine:
        layers, disks, memory = self._storage.layers, self._storage.disks, manifest.memory
        machine = Machine(
            layers, disks, RootDisk(layers, manifest.disk.layers, new_layer("disk")), resources, host_class
        )
        state = [memory.state] if memory else []
        machine.rebase_memory(memory.layers if memory else ())
        berth = None
        try:
            with layers.pin(state):
                await layers.fetch(state)
                memory_file = await machine.undo.enter_async_context(
                    self._storage.memory.open(machine.memory_layers, resources.memory_mb)
                )
                lap("memory")
                await machine.root.open(disks, resources.disk_mb)
                lap("disk")
                async with self.turns.take():
                    lap("queue")
                    if slot is None:
                        slot, berth = await self.berths.take()
                        machine.undo_slot.push_async_callback(self.network.release, slot)
                    machine.slot = slot
                    lap("network")
                    start = layers.path(memory.state) if memory else self._boot_files
                    machine.vm = await self._engine.launch(
                        VmSpec(resources, memory_file, machine.root.disk, slot, start, host_class.engine, berth)
                    )
                    machine.undo.push_async_callback(machine.vm.stop)
                    lap("engine")
        except BaseException:
            await machine.destroy()
            raise
        return machine

    async def adopt(self, record: MachineRecord, policy: NetworkPolicy) -> Machine:
        """Raises SandboxGone if the VM has ended. After any other error the VM is as it was."""
        layers, disks, resources = self._storage.layers, self._storage.disks, record.resources
        root = RootDisk(layers, record.disk_layers, record.upper)
        machine = Machine(layers, disks, root, resources, record.host_class)
        machine.rebase_memory(record.memory_layers)
        if record.staged:
            root.expect(record.staged)
        staged = layers.path(record.staged) if record.staged else None
        try:
            self._engine.check_survived(record.vm)
            root.use(await disks.adopt(record.disk, layers.path(record.upper), staged, resources.disk_mb))
            machine.slot = await self.network.adopt(record.slot, record.pid, policy)
            machine.undo_slot.push_async_callback(self.network.release, machine.slot)
            machine.vm = await self._engine.adopt(record.vm, resources, root.disk, record.host_class.engine)
        except SandboxGone:
            await machine.destroy()
            raise
        machine.undo.push_async_callback(machine.vm.stop)
        root.note_seal()
        return machine

    async def reclaim(self) -> None:
        """Remove all that earlier agents left and that was not adopted. VMs go first, as they hold the rest."""
        await self._engine.reclaim()
        await self._storage.disks.reclaim()
        await self.network.reclaim()

"""A VM with all that it holds: its disk, its memory file, its network slot and leases on their layers."""

import platform
from collections.abc import Sequence
from contextlib import AsyncExitStack

from hostagent import host
from hostagent.disks.base import Disk
from hostagent.engines.base import Engine, Vm, VmSpec
from hostagent.guest.kernel import BootFiles
from hostagent.network.base import Network, Slot
from hostagent.snapshots.layers import Layers, new_layer
from hostagent.snapshots.manifest import HostClass, Layer, Manifest
from hostagent.storage import Storage
from ramet.errors import IncompatibleHost
from ramet.wire import Resources


class Machine:
    vm: Vm
    disk: Disk
    slot: Slot

    def __init__(self, layers: Layers, manifest: Manifest, resources: Resources, host_class: HostClass) -> None:
        self._layers = layers
        self.resources = resources
        self.host_class = host_class
        self.disk_layers = manifest.disk.layers
        self.upper = new_layer("disk")
        self._staged = self.upper
        self.memory_layers: tuple[Layer, ...] = ()
        self._memory_lease = layers.keep([])
        self.stale_bytes = 0
        """How much the last capture copied that had not changed since the one before."""
        # Each resource registers its undo as it is acquired. The slot has its own, as it can pass to another machine.
        self.undo, self.undo_slot = AsyncExitStack(), AsyncExitStack()
        self.undo.enter_context(layers.pin([*self.disk_layers, self.upper]))
        self.undo.callback(lambda: self._memory_lease.release())

    def rebase_memory(self, chain: Sequence[Layer]) -> None:
        """Name the memory with which the next capture is compared."""
        previous, self._memory_lease = self._memory_lease, self._layers.keep(chain)
        self.memory_layers = tuple(chain)
        previous.release()

    async def stage_disk(self) -> None:
        self._staged = new_layer("disk")
        self.undo.enter_context(self._layers.pin([self._staged]))
        await self.disk.stage(self._layers.path(self._staged))

    async def seal_disk(self) -> None:
        await self.disk.seal()
        self.disk_layers, self.upper = (*self.disk_layers, self.upper), self._staged

    async def destroy(self) -> None:
        """Repeatable."""
        async with self.undo_slot:
            await self.undo.aclose()


class Launcher:
    """Makes paused machines out of snapshots."""

    def __init__(self, engine: Engine, network: Network, storage: Storage, boot_files: BootFiles) -> None:
        self._engine, self._network, self._storage, self._boot_files = engine, network, storage, boot_files
        self.host_class = HostClass(
            architecture=platform.machine(),
            cpu_model=host.cpu_model(),
            host_kernel=platform.release(),
            engine=engine.identity,
            guest_kernel=boot_files.kernel_release,
            guestd=boot_files.guestd_digest,
        )

    async def boot(self, manifest: Manifest, resources: Resources) -> Machine:
        return await self._launch(manifest.model_copy(update={"memory": None}), resources, self.host_class, None)

    async def restore(self, manifest: Manifest, *, borrowed_slot: Slot | None = None) -> Machine:
        assert manifest.memory is not None
        captured_on = manifest.memory.host_class
        if obstacle := self._engine.obstacle(captured_on, self.host_class):
            raise IncompatibleHost(
                f"Cannot restore the memory of snapshot {manifest.id} on this host: {obstacle}. Its files are whole. "
                'To boot from them, connect with on_resume="reboot", or create with metadata={"ramet.boot": "disk"}.'
            )
        # The guest goes on running the kernel and the guestd that are in its memory.
        guest = {"guest_kernel": captured_on.guest_kernel, "guestd": captured_on.guestd}
        return await self._launch(manifest, manifest.resources, self.host_class.model_copy(update=guest), borrowed_slot)

    async def _launch(
        self, manifest: Manifest, resources: Resources, host_class: HostClass, slot: Slot | None
    ) -> Machine:
        layers, memory = self._storage.layers, manifest.memory
        machine = Machine(layers, manifest, resources, host_class)
        state = [memory.state] if memory else []
        machine.rebase_memory(memory.layers if memory else ())
        try:
            with layers.pin(state):
                await layers.fetch([*machine.disk_layers, *state])
                memory_file = await machine.undo.enter_async_context(
                    self._storage.memory.open(machine.memory_layers, resources.memory_mb)
                )
                machine.slot = slot or await self._network.acquire()
                if slot is None:
                    machine.undo_slot.push_async_callback(self._network.release, machine.slot)
                lowers = [layers.path(layer) for layer in machine.disk_layers]
                machine.disk = await self._storage.disks.open(lowers, layers.path(machine.upper), resources.disk_mb)
                machine.undo.push_async_callback(machine.disk.close)
                start = layers.path(memory.state) if memory else self._boot_files
                machine.vm = await self._engine.launch(
                    VmSpec(resources, memory_file, machine.disk, machine.slot, start)
                )
                machine.undo.push_async_callback(machine.vm.stop)
        except BaseException:
            await machine.destroy()
            raise
        return machine

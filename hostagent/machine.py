"""A VM with all that it holds: its disk, its memory file, its network slot and leases on their layers."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from hostagent.disks.base import Disk, Disks
from hostagent.engines.base import SwappableVm, Vm
from hostagent.network.base import Slot
from hostagent.snapshots.layers import Layers, new_layer
from hostagent.snapshots.manifest import HostClass, Layer, Record
from ramet.wire import Resources


class MachineRecord(Record):
    """What a later agent needs to adopt a machine."""

    resources: Resources
    host_class: HostClass
    vm: str
    pid: int
    slot: int
    disk_format: str
    disk: str
    disk_layers: tuple[Layer, ...]
    upper: Layer
    staged: Layer | None
    """Whether the disk has moved on to this one since is for the disk to say."""
    memory_layers: tuple[Layer, ...]

    @property
    def layers(self) -> list[Layer]:
        return [*self.disk_layers, self.upper, *([self.staged] if self.staged else []), *self.memory_layers]


class RootDisk:
    """An open disk, and the layers that it is made of."""

    disk: Disk

    def __init__(self, layers: Layers, lowers: Sequence[Layer], upper: Layer) -> None:
        self._layers = layers
        self.lowers, self.upper = tuple(lowers), upper
        self.staged: Layer | None = None
        self.undo = AsyncExitStack()
        self.undo.enter_context(layers.pin([*lowers, upper]))

    async def open(self, disks: Disks, size_mb: int) -> None:
        places = await self._layers.locate(self.lowers, on_demand=disks.loads_on_demand)
        self.use(await disks.open(places, self._layers.path(self.upper), size_mb))

    def use(self, disk: Disk) -> None:
        self.disk = disk
        self.undo.push_async_callback(disk.close)

    def expect(self, staged: Layer) -> None:
        self.undo.enter_context(self._layers.pin([staged]))
        self.staged = staged

    def note_seal(self) -> None:
        """Catch up with the disk, if it has moved on to the staged layer."""
        if self.staged and self.disk.upper == self._layers.path(self.staged):
            self.lowers, self.upper, self.staged = (*self.lowers, self.upper), self.staged, None


class Machine:
    vm: Vm
    slot: Slot

    def __init__(
        self, layers: Layers, disks: Disks, root: RootDisk, resources: Resources, host_class: HostClass
    ) -> None:
        self._layers, self._disks = layers, disks
        self.root, self.resources, self.host_class = root, resources, host_class
        self.memory_layers: tuple[Layer, ...] = ()
        self._memory_lease = layers.keep([])
        self.stale_bytes = 0
        """How much the last capture copied that had not changed since the one before."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when `record` has changed, and before anything rests on that. If it raises, the change is undone."""
        # Each resource registers its undo as it is acquired. The slot has its own, as it can pass to another machine.
        self.undo, self.undo_slot = AsyncExitStack(), AsyncExitStack()
        self.undo.callback(lambda: self._memory_lease.release())
        self.undo.push_async_callback(lambda: self.root.undo.aclose())

    def record(self) -> MachineRecord:
        return MachineRecord(
            resources=self.resources,
            host_class=self.host_class,
            vm=self.vm.name,
            pid=self.vm.pid,
            slot=self.slot.index,
            disk_format=self._disks.format,
            disk=self.root.disk.name,
            disk_layers=self.root.lowers,
            upper=self.root.upper,
            staged=self.root.staged,
            memory_layers=self.memory_layers,
        )

    def rebase_memory(self, chain: Sequence[Layer]) -> None:
        """Name the memory with which the next capture is compared."""
        before, self.memory_layers = self.memory_layers, tuple(chain)
        try:
            self.on_change()
        except BaseException:
            self.memory_layers = before
            raise
        previous, self._memory_lease = self._memory_lease, self._layers.keep(chain)
        previous.release()

    async def stage_disk(self) -> None:
        staged = new_layer("disk")
        self.root.expect(staged)
        self.on_change()
        await self.root.disk.stage(self._layers.path(staged))

    async def seal_disk(self) -> None:
        try:
            await self.root.disk.seal()
        finally:
            self.root.note_seal()

    async def swap_disk(self, lowers: Sequence[Layer]) -> None:
        """Put a paused VM, whose disk has just been sealed, on a shorter chain of the same contents."""
        assert isinstance(self.vm, SwappableVm)
        old, new = self.root, RootDisk(self._layers, lowers, new_layer("disk"))
        try:
            await new.open(self._disks, self.resources.disk_mb)
            try:
                # A crash between these two is harmless: an agent that adopts a paused VM puts it on the recorded disk.
                await self.vm.swap_disk(new.disk)
                self.root = new
                self.on_change()
            except BaseException:
                self.root = old
                await self.vm.swap_disk(old.disk)
                raise
        finally:
            await (old if self.root is new else new).undo.aclose()

    async def destroy(self) -> None:
        """Repeatable."""
        async with self.undo_slot:
            await self.undo.aclose()

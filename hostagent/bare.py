"""A VM on an engine with nothing else around it: no snapshot store, no network, no pool."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from hostagent.disks.base import Disk, Disks
from hostagent.engines.base import Engine, Vm, VmSpec
from hostagent.guest.client import Guest
from hostagent.guest.kernel import BootFiles
from hostagent.network.base import Slot
from ramet.files import MIB
from ramet.ids import new_id
from ramet.wire import Resources


@dataclass(frozen=True)
class BareVm:
    vm: Vm
    guest: Guest
    disk: Disk
    upper: Path
    memory: Path


@dataclass(frozen=True)
class BareHost:
    engine: Engine
    disks: Disks
    scratch: Path
    """Gets each VM's upper layer, which is the caller's to remove."""

    @asynccontextmanager
    async def launch(
        self, resources: Resources, layers: Sequence[Path], start: BootFiles | Path, memory: Path | None = None
    ) -> AsyncIterator[BareVm]:
        """Yields a paused VM, and a guest that is not connected yet."""
        if memory is None:
            memory = self.scratch / new_id("zeros-")
            with memory.open("xb") as zeros:
                zeros.truncate(resources.memory_mb * MIB)
        upper = self.scratch / new_id("upper-")
        async with AsyncExitStack() as undo:
            disk = await self.disks.open(layers, upper, resources.disk_mb)
            undo.push_async_callback(disk.close)
            vm = await self.engine.launch(VmSpec(resources, memory, disk, Slot(0, None), start))
            undo.push_async_callback(vm.stop)
            guest = Guest()
            vm.on_stall = guest.cancel_all
            undo.callback(guest.link.close)
            yield BareVm(vm, guest, disk, upper, memory)

"""Disks as chains of qcow2 files.

No file names the one below it: the chain is given in full each time it is opened. So a layer is the same bytes on
every host and under any path, and QEMU never follows a name found in a file.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostagent.disks.base import Disk, Disks, StoredLayer
from hostagent.disks.loading.client import EndpointClient
from hostagent.disks.loading.nbd import export_name
from hostagent.programs import run
from ramet import pagecache
from ramet.errors import RametError
from ramet.files import partial_name
from ramet.ids import new_id
from ramet.tasks import SingleFlight

Options = dict[str, Any]
Monitor = Callable[[str, Options], Awaitable[Any]]

_UPPER = "upper"
_MAX_NODE_NAME = 31
# For so long a read waits for the layer endpoint to come back: as good as for ever.
_RECONNECT_S = 365 * 24 * 3600


def _file(path: Path) -> Options:
    # Locks are useless on files that never change. Flushes are dropped because QEMU would wait for them with the VM
    # stopped, and a running VM does not survive a power cut anyway: sealed layers are synced when they must be.
    return {"driver": "file", "filename": str(path), "locking": "off", "cache": {"no-flush": True}}


def _node(file: Options, backing: Options | str | None) -> Options:
    return {"driver": "qcow2", "file": file, "backing": backing}


def _writable_node(name: str, path: Path, backing: str | None) -> Options:
    return {**_node(_file(path), backing), "node-name": name, "discard": "unmap"}


def _chain(layers: Sequence[Path]) -> Options | None:
    return _node(_file(layers[-1]), _chain(layers[:-1])) if layers else None


class Qcow2Disk(Disk):
    """Whoever opens the chain takes `blockdevs`, and then gives the disk its QMP monitor.

    Only a disk that has a layer in the store has a `name`, by which the layer endpoint knows its reads.
    """

    def __init__(self, disks: "Qcow2Disks", name: str, layers: Sequence[Options], upper: Path, size_mb: int) -> None:
        self._disks, self.name, self._size_mb = disks, name, size_mb
        self.upper = self._next_upper = upper
        self._staged: str | None = None
        self.monitor: Monitor | None = None
        self.top = _UPPER
        self.blockdevs = [
            {**_node(file, f"layer{depth - 1}" if depth else None), "node-name": f"layer{depth}", "read-only": True}
            for depth, file in enumerate(layers)
        ]
        self.blockdevs.append(_writable_node(self.top, upper, f"layer{len(layers) - 1}"))

    async def find_top(self) -> None:
        """For a chain that an earlier agent opened."""
        assert self.monitor is not None
        (drive,) = await self.monitor("query-blockstats", {})
        self.top = drive["node-name"]
        nodes = await self.monitor("query-named-block-nodes", {"flat": True})
        # A node that is staged has nothing under it yet.
        loose = (node["node-name"] for node in nodes if not node["backing_file_depth"])
        self._staged = next((name for name in loose if name.startswith(_UPPER)), None)
        # Asked of the file's own node. The top's name describes the whole chain, and QEMU cuts it short at 4 KiB.
        self.upper = Path(next(node["file"] for node in nodes if node["node-name"] == drive["parent"]["node-name"]))

    @property
    def reads_can_wait(self) -> bool:
        return bool(self.name)

    async def finish_reads(self) -> None:
        if self.name and self._disks.endpoint:
            await self._disks.endpoint.finish_reads(self.name)

    async def stage(self, next_upper: Path) -> None:
        assert self.monitor is not None
        await self.finish_reads()  # A capture that could not stop the VM should not freeze its workload either.
        unused, self._staged = self._staged, None
        if unused:
            with suppress(RametError):
                await self.monitor("blockdev-del", {"node-name": unused})
        await self._disks.create_empty(next_upper, self._size_mb)
        name = f"{_UPPER}{new_id()}"[:_MAX_NODE_NAME]
        await self.monitor("blockdev-add", _writable_node(name, next_upper, None))
        self._staged, self._next_upper = name, next_upper

    async def seal(self) -> None:
        assert self.monitor is not None and self._staged is not None
        await self.monitor("blockdev-snapshot", {"node": self.top, "overlay": self._staged})
        self.top, self._staged, self.upper = self._staged, None, self._next_upper

    async def drop_cache(self) -> None:
        await asyncio.to_thread(pagecache.drop, self.upper)

    async def close(self) -> None:
        self.monitor = None


class Qcow2Disks(Disks):
    format = "qcow2"

    def __init__(self, endpoint: EndpointClient | None = None) -> None:
        self.endpoint, self.loads_on_demand = endpoint, endpoint is not None
        self._empty: dict[int, bytes] = {}
        self._creating = SingleFlight[bytes]()

    async def create_empty(self, path: Path, size_mb: int) -> None:
        """An empty layer is the same few bytes every time, so qemu-img runs only for the first of each size."""

        async def first() -> bytes:
            await run("qemu-img", "create", "-q", "-f", "qcow2", path, f"{size_mb}M")
            return path.read_bytes()

        if size_mb not in self._empty:
            self._empty[size_mb] = await self._creating.run(str(size_mb), first)
        path.write_bytes(self._empty[size_mb])

    def _source(self, layer: Path | StoredLayer, disk: str) -> Options:
        if isinstance(layer, Path):
            return _file(layer)
        assert self.endpoint is not None
        server = {"type": "unix", "path": str(self.endpoint.nbd_socket)}
        return {"driver": "nbd", "server": server, "export": export_name(layer, disk), "reconnect-delay": _RECONNECT_S}

    async def prefetch(self, layers: Sequence[Path | StoredLayer]) -> None:
        if self.endpoint:
            await self.endpoint.prefetch(layers)

    async def open(self, layers: Sequence[Path | StoredLayer], upper: Path, size_mb: int) -> Disk:
        name = new_id() if any(isinstance(layer, StoredLayer) for layer in layers) else ""
        if self.endpoint:
            await self.endpoint.start(layers, name)
        await self.create_empty(upper, size_mb)
        return Qcow2Disk(self, name, [self._source(layer, name) for layer in layers], upper, size_mb)

    async def adopt(self, name: str, upper: Path, staged: Path | None, size_mb: int) -> Disk:
        """The chain lives in the process that has it open, and only that one's monitor can tell what is on top."""
        return Qcow2Disk(self, name, [], upper, size_mb)

    async def import_raw(self, image: Path, layer: Path) -> None:
        await run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", image, layer)

    async def squash(self, layers: Sequence[Path], keep: int, merged: Path, size_mb: int) -> None:
        if keep == 0:
            await run("qemu-img", "convert", "-O", "qcow2", f"json:{json.dumps(_chain(layers))}", merged)
            return
        # A commit copies all that a chain holds into its bottom, here an empty layer. It opens the top for writing, so
        # that is an empty layer too.
        top = partial_name(merged)
        try:
            await self.create_empty(merged, size_mb)
            await self.create_empty(top, size_mb)
            chain = f"json:{json.dumps(_chain([merged, *layers[keep:], top]))}"
            await run("qemu-img", "commit", "-q", "-d", "-b", merged, chain)
        finally:
            top.unlink(missing_ok=True)

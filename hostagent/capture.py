"""Capturing a running sandbox as a snapshot.

The VM stands still only while its changed pages are copied and its disk is sealed. Whatever fails, it goes on, and
the next capture is whole: pages are compared with the last memory that was kept, not with the last that was tried.
"""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from pathlib import Path

from hostagent.engines.base import SwappableVm
from hostagent.guest.streams import GuestError
from hostagent.launcher import Launcher
from hostagent.machine import Machine
from hostagent.memory.layer import Pages, write_layer
from hostagent.sandbox import Sandbox
from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import DiskImage, Layer, Manifest, MemoryImage
from hostagent.storage import Storage
from ramet.blame import End
from ramet.errors import Conflict, GuestUnresponsive, RametError
from ramet.files import MIB
from ramet.tasks import log_failure, outwait
from ramet.telemetry.metrics import STOP_SECONDS
from ramet.telemetry.phases import lap, timed
from ramet.wire import Purpose

ANSWER_TIMEOUT_S = 5
SYNC_TIMEOUT_S = 20
FORK_SYNC_TIMEOUT_S = 5
DISK_SYNC_TIMEOUT_S = 300
# QEMU yields every page written since the restore. Past this much that is copied for nothing, the VM is moved.
MAX_STALE_BYTES = 128 * MIB
PAUSED = "it is paused; connect to it to resume it"
UNWRITTEN = "The guest did not write out its files, so they were not captured."


async def _answers(request: Awaitable[None], timeout_s: float) -> bool:
    try:
        async with asyncio.timeout(timeout_s):
            await request
    except (TimeoutError, GuestError):
        return False
    return True


def _manifest(sandbox: Sandbox, snapshot_id: str, disk: DiskImage, memory: MemoryImage | None) -> Manifest:
    return Manifest(
        id=snapshot_id,
        parent=sandbox.origin,
        resources=sandbox.machine.resources,
        workload=sandbox.workload,
        network=sandbox.network,
        disk=disk,
        memory=memory,
        untold_rewind=sandbox.untold_rewind,
    )


async def _save_and_seal(machine: Machine, state: Path) -> Pages:
    """Side by side: a paused VM has no write under way, so neither changes what the other reads."""
    sealing = asyncio.create_task(machine.seal_disk())
    try:
        pages = await machine.vm.save(state)
        lap("save")
    finally:
        await outwait(sealing)
    sealing.result()
    lap("seal")
    return pages


class Capturer:
    def __init__(self, storage: Storage, launcher: Launcher) -> None:
        self._storage, self._launcher = storage, launcher

    async def capture(
        self,
        sandbox: Sandbox,
        snapshot_id: str,
        purpose: Purpose,
        *,
        require_answer: bool,
        end: End = End.PAUSED,
        stored: bool = False,
    ) -> Manifest:
        """After a pause the VM is left stopped, for the caller to destroy. If this raises there is no snapshot.

        With `stored`, a pause counts only once it is in the blob store.
        """
        async with sandbox.exclusive:
            # A snapshot that is kept must be whole on its disk alone, for the day its memory cannot be restored. And
            # what a fork's parent leaves unwritten, each child would write to a layer of its own.
            await self._get_ready(sandbox, snapshot_id, FORK_SYNC_TIMEOUT_S if purpose == "fork" else SYNC_TIMEOUT_S)
            await sandbox.machine.vm.prepare_save()
            lap("prepare")
            try:
                return await self._capture(sandbox, snapshot_id, purpose, require_answer, end, stored)
            except BaseException:
                await self._storage.snapshots.delete(snapshot_id)
                raise

    async def capture_disk(
        self, sandbox: Sandbox, snapshot_id: str, purpose: Purpose, end: End = End.PAUSED, *, stored: bool = False
    ) -> Manifest:
        """Like `capture`, of the files alone. It needs the guest's answer, as its memory may hold unwritten data."""
        async with sandbox.exclusive:
            machine, storage = sandbox.machine, self._storage
            if not await self._get_ready(sandbox, snapshot_id, DISK_SYNC_TIMEOUT_S):
                raise GuestUnresponsive(UNWRITTEN)
            frozen = False
            try:
                # Again, for what the workload has written meanwhile.
                if not (frozen := await _answers(sandbox.guest.freeze_and_sync(), DISK_SYNC_TIMEOUT_S)):
                    raise GuestUnresponsive(UNWRITTEN)
                lap("freeze")
                await machine.vm.pause()
                lap("stop")
                await machine.seal_disk()
                lap("seal")
                disk = DiskImage(format=storage.disks.format, layers=storage.squasher.shorten(machine.root.lowers))
                manifest = _manifest(sandbox, snapshot_id, disk, None)
                storage.snapshots.add(manifest)
                if purpose == "pause":
                    await self._secure(snapshot_id, stored)
                    sandbox.disconnect(PAUSED, end)
                else:
                    await machine.vm.resume()
                    await self._wake(sandbox, frozen)
            except BaseException:
                try:
                    with suppress(RametError):
                        await machine.vm.resume()
                        await self._wake(sandbox, frozen)
                finally:
                    await storage.snapshots.delete(snapshot_id)
                raise
            storage.squasher.consider(manifest)
            return manifest

    async def _secure(self, snapshot_id: str, stored: bool) -> None:
        snapshots = self._storage.snapshots
        await (snapshots.upload if stored else snapshots.persist)(snapshot_id)
        lap("upload" if stored else "persist")

    async def _get_ready(self, sandbox: Sandbox, snapshot_id: str, sync_timeout_s: float) -> bool:
        """Says whether the guest wrote out its files."""
        lap("queue")
        sandbox.check_running()
        if snapshot_id in self._storage.snapshots:
            raise Conflict(f"Snapshot {snapshot_id} exists already.")
        await self._storage.require_room()
        await self._storage.squasher.catch_up(sandbox.machine.root.lowers)
        lap("prepare")
        # First, since staging flushes the host's cache of the disk, which would otherwise be left for the stop.
        synced = await _answers(sandbox.guest.sync(), sync_timeout_s)
        lap("sync")
        await sandbox.machine.stage_disk()
        lap("prepare")
        return synced

    async def _capture(
        self, sandbox: Sandbox, snapshot_id: str, purpose: Purpose, require_answer: bool, end: End, stored: bool
    ) -> Manifest:
        machine, storage = sandbox.machine, self._storage
        is_deep = len(storage.squasher.shorten(machine.root.lowers)) < len(machine.root.lowers)
        can_swap = isinstance(machine.vm, SwappableVm)
        moves = purpose != "pause" and not can_swap and (is_deep or machine.stale_bytes > MAX_STALE_BYTES)
        state, began = new_layer("state"), time.monotonic()
        stopped, frozen = True, False

        async def go_on() -> None:
            nonlocal stopped
            stopped = False
            await sandbox.machine.vm.resume()
            await self._wake(sandbox, frozen)
            STOP_SECONDS.observe(time.monotonic() - began)

        try:
            with storage.layers.pin([state]), ExitStack() as held:
                frozen = await _answers(sandbox.guest.freeze(), ANSWER_TIMEOUT_S)
                if require_answer and not frozen:
                    raise GuestUnresponsive(f"The guest did not answer in {ANSWER_TIMEOUT_S} s, so it was not paused.")
                lap("freeze")
                await machine.vm.pause()
                lap("stop")
                pages = await _save_and_seal(machine, storage.layers.path(state))
                lender = machine.root.lowers[-1]
                held.enter_context(storage.layers.pin([lender]))
                if purpose != "pause" and can_swap and is_deep:
                    await self._shorten_disk(sandbox)
                    lap("move")
                if purpose != "pause" and not moves:
                    await go_on()
                manifest = await self._record(sandbox, snapshot_id, state, pages, lender, frozen)
                lap("layer")
            if purpose == "pause":
                await self._secure(snapshot_id, stored)
                sandbox.disconnect(PAUSED, end)
            elif moves:
                with timed("hostagent", "move", sandbox.id):
                    await self._move(sandbox, manifest)
                lap("move")
                await go_on()
        except BaseException:
            if stopped:
                with suppress(RametError):  # It has died, which the first error tells better.
                    await go_on()
            raise
        storage.squasher.consider(manifest)
        return manifest

    @staticmethod
    async def _wake(sandbox: Sandbox, answered_before: bool) -> None:
        # The request stands even if we stop waiting: a guest that comes round later finds it behind the freeze.
        await _answers(sandbox.guest.wake(), ANSWER_TIMEOUT_S if answered_before else 0.1)
        lap("wake")

    async def _record(
        self, sandbox: Sandbox, snapshot_id: str, state: Layer, pages: Pages, lender: Layer, frozen: bool
    ) -> Manifest:
        machine, storage = sandbox.machine, self._storage
        layer = new_layer("memory", lender=lender)
        with storage.layers.pin([layer]):
            async with storage.memory.open(machine.memory_layers, machine.resources.memory_mb) as previous:
                changed = await asyncio.to_thread(write_layer, storage.layers.path(layer), pages.pieces(), previous)
            machine.stale_bytes = pages.size - changed
            machine.rebase_memory((*storage.squasher.shorten(machine.memory_layers), layer))
            machine.vm.confirm_save()
        disk = DiskImage(format=storage.disks.format, layers=storage.squasher.shorten(machine.root.lowers))
        memory = MemoryImage(host_class=machine.host_class, state=state, layers=machine.memory_layers, frozen=frozen)
        manifest = _manifest(sandbox, snapshot_id, disk, memory)
        storage.snapshots.add(manifest)
        sandbox.origin = snapshot_id
        return manifest

    async def _shorten_disk(self, sandbox: Sandbox) -> None:
        try:
            await sandbox.machine.swap_disk(self._storage.squasher.shorten(sandbox.machine.root.lowers))
        except Exception as error:
            log_failure("moving a sandbox onto a shorter disk chain", error, sandbox=sandbox.id)

    async def _move(self, sandbox: Sandbox, manifest: Manifest) -> None:
        """Put a stopped sandbox in a new VM restored from its own snapshot. Its streams and connections go on."""
        old = sandbox.machine
        try:
            new = await self._launcher.restore(manifest, borrowed_slot=old.slot)
            sandbox.machine, new.on_change = new, old.on_change
            try:
                new.on_change()
            except BaseException:
                sandbox.machine = old
                await new.destroy()
                raise
        except Exception as error:
            log_failure("moving a sandbox onto its snapshot", error, sandbox=sandbox.id)
            return
        sandbox.guest.link.disconnect()
        new.undo_slot = old.undo_slot.pop_all()
        try:
            if sandbox.guard:  # A leased sandbox's new process is held to the lease before it runs.
                await sandbox.guard()
            await new.vm.resume()
            await sandbox.finish_restore(manifest)
        except RametError as error:
            sandbox.die(error)
            raise
        finally:
            await old.destroy()

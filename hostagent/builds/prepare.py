"""Gives an image what a sandbox needs, without running any of its programs."""

import posixpath
import re
import stat
from dataclasses import replace

from hostagent.builds.accounts import Accounts, append_line
from hostagent.builds.steps import ensure_directory
from hostagent.guest.client import Guest
from hostagent.images.entries import Entry
from hostagent.images.resolved import ResolvedImage
from hostagent.images.unpacker import unpack
from hostagent.snapshots.manifest import Workload
from hostagent.templates.shell import find, read_bytes

DEFAULT_USER = "user"
SUDO_RULE = f"{DEFAULT_USER} ALL=(ALL:ALL) NOPASSWD: ALL"
# With this file guestd leaves /run on the disk, where images keep directories that their servers need.
RUN_MARKER = "/run/.on-disk"


def workload_of(image: ResolvedImage) -> Workload:
    config = image.config
    return Workload(
        envs=config.env,
        user=config.user or DEFAULT_USER,
        workdir=config.workdir and posixpath.join("/", config.workdir),
        warm_command="bash -l -c ls || sh -l -c ls",
        lists_hostname=True,
    )


async def _is_directory(guest: Guest, path: str) -> bool:
    entry = await find(guest, path)
    return entry is not None and stat.S_ISDIR(entry.followed_mode)


async def prepare(guest: Guest, workload: Workload) -> None:
    await unpack(guest, [Entry.file(RUN_MARKER, b"")], as_layer=True)  # Under what is mounted there now.
    if not await _is_directory(guest, "/tmp"):
        await guest.remove("root", "/tmp")
    await unpack(
        guest,
        [
            Entry.directory("/tmp", 0o1777),
            # Also where there is no sudo yet, for the step that installs it.
            replace(Entry.directory("/etc/sudoers.d", 0o750), keep_existing=True),
            Entry.file("/etc/sudoers.d/ramet", f"{SUDO_RULE}\n".encode(), 0o440),
        ],
    )
    if not re.search(rb"^[#@]includedir\s+/etc/sudoers.d", await read_bytes(guest, "/etc/sudoers") or b"", re.M):
        await append_line(guest, "/etc/sudoers", SUDO_RULE, create=False)
    if not re.search(rb"^127\.0\.0\.1\s", await read_bytes(guest, "/etc/hosts") or b"", re.M):
        await append_line(guest, "/etc/hosts", "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback")
    accounts = await Accounts.read(guest)
    for name in ("root", DEFAULT_USER, workload.user):
        await accounts.ensure(name)
    if workload.workdir:
        await ensure_directory(guest, workload.user, workload.workdir)

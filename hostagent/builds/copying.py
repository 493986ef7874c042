"""COPY. The SDK's archive holds what the source matched, under the paths that those have in the build context."""

import asyncio
import posixpath
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath

from hostagent.builds.accounts import Account, Accounts
from hostagent.builds.errors import StepFailed
from hostagent.builds.steps import ensure_directory
from hostagent.builds.variables import expand
from hostagent.guest.client import Guest
from hostagent.images.blobs import BadArchive
from hostagent.images.entries import Entry, Kind
from hostagent.images.tar import read_archive
from hostagent.images.unpacker import unpack
from hostagent.snapshots.manifest import Workload
from hostagent.templates.shell import abridged, find
from ramet.build_wire import Step
from ramet.config import Settings
from ramet.files import MIB

Reader = Callable[[], Iterator[Entry]]
_PATTERN = re.compile(r"[*?\[{\\]|[@+!]\(")


@dataclass(frozen=True)
class Source:
    root: str
    """What takes the destination's place: the source itself, or the directory that its first wildcard is in."""
    only_file: str | None
    """The archive's one entry, if it has just one and that is no directory."""


def _is_within(path: str, root: str) -> bool:
    return not root or path == root or path.startswith(root + "/")


def survey(read: Reader, pattern: str) -> Source:
    written = posixpath.normpath("/" + pattern).lstrip("/")
    fixed = "/".join(takewhile(lambda part: not _PATTERN.search(part), written.split("/")))
    # A name may hold wildcards, escaped or not, as app/[id] does. A Windows client may write it with backslashes.
    with_slashes = posixpath.normpath("/" + pattern.replace("\\", "/")).lstrip("/")
    roots, entries, last = [written, re.sub(r"\\(.)", r"\1", written), with_slashes, fixed], 0, None
    for last in read():
        roots, entries = [root for root in roots if _is_within(last.path, root)], entries + 1
    if last is None or not roots:
        raise StepFailed(f"The uploaded files are not those of '{abridged(pattern)}'.")
    return Source(roots[0], last.path if entries == 1 and last.kind != Kind.DIRECTORY else None)


def placed(read: Reader, root: str, destination: str, owner: Account, mode: int | None) -> Iterator[Entry]:
    made = {destination}

    def moved(path: str) -> str:
        if not _is_within(path, root):
            raise StepFailed(f"The uploaded files link to '{abridged(path)}', which is not among them.")
        return str(PurePosixPath(destination, path.removeprefix(root).lstrip("/")))

    for entry in read():
        path = moved(entry.path)
        if path == destination and entry.kind == Kind.DIRECTORY:
            continue  # A directory's contents are copied, and not the directory.
        if path != destination:
            # A pattern such as **/*.py matches files and none of the directories that they are in.
            for parent in reversed(list(takewhile(lambda up: up not in made, map(str, PurePosixPath(path).parents)))):
                made.add(parent)
                yield replace(Entry.directory(parent, 0o755, owner.uid, owner.gid), keep_existing=True)
        if entry.kind == Kind.DIRECTORY:
            made.add(path)
        yield replace(
            entry,
            path=path,
            target=moved(entry.target) if entry.kind == Kind.HARD_LINK else entry.target,
            uid=owner.uid,
            gid=owner.gid,
            mode=entry.mode if mode is None else mode,
            keep_existing=entry.kind == Kind.DIRECTORY,
        )


async def copy(guest: Guest, step: Step, workload: Workload, archive: Path, settings: Settings) -> None:
    pattern, wanted, owner_name, mode = (*step.args, "", "")[:4]
    wanted, owner_name = (expand(text, workload.environment) for text in (wanted, owner_name))
    accounts = await Accounts.read(guest)
    user = accounts.find(workload.user)
    owner = accounts.owner(owner_name) if owner_name else user
    read = partial(
        read_archive,
        archive,
        max_bytes=settings.max_disk_mb * MIB,
        max_entries=settings.build_copy_files,
        limits="RAMET_MAX_DISK_MB or RAMET_BUILD_COPY_FILES",
    )
    try:
        source = await asyncio.to_thread(survey, read, pattern)
    except (BadArchive, StepFailed):
        archive.unlink(missing_ok=True)  # Else the SDK would be told that it need not upload these files again.
        raise
    destination = "/" + posixpath.normpath(posixpath.join("/", workload.workdir or user.home, wanted)).lstrip("/")
    root, file, directory = source.root, source.only_file, destination
    if file is not None:
        existing = await find(guest, destination)
        into = posixpath.basename(wanted) in ("", ".", "..") or (existing and stat.S_ISDIR(existing.followed_mode))
        # Docker takes `target/*.jar app.jar` to name a file, and E2B takes `folder/* folder` to name a directory.
        suffix = PurePosixPath(file).suffix
        if not into and (file == root or (suffix and suffix == PurePosixPath(destination).suffix)):
            root, directory = file, posixpath.dirname(destination)
        elif file == root:
            root = posixpath.dirname(file)
    await ensure_directory(guest, owner.ids, directory)
    await unpack(guest, placed(read, root, destination, owner, int(mode, 8) if mode else None))

"""`ramet cp`. As with `cp -r`, what is copied to an existing directory goes inside it.

A sandbox is not trusted: nothing that it lists is written outside the target, or through a link.
"""

import os
import posixpath
import shlex
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from ramet.errors import InvalidRequest, RametError, SandboxGone
from ramet.files import replacing
from ramet.plain_text import visible
from ramet.progress import console
from ramet.remote.inside import Ended, Inside, Json, Output

CHUNK_BYTES = 256 * 1024
SCRIPT_BYTES = 64 * 1024

Counted = Callable[[Iterable[bytes]], Iterator[bytes]]


@contextmanager
def _progress(total: int) -> Iterator[Counted]:
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                bar.advance(task, len(chunk))
                yield chunk

        yield counted


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def _skip(path: object) -> None:
    console.print(f"Skipped {visible(str(path))}, which is no file, directory or link.")


def _is_directory(inside: Inside, path: str) -> bool:
    try:
        return bool(inside.stat(path)["type"] == "FILE_TYPE_DIRECTORY")
    except RametError as error:
        if error.status != 404 or isinstance(error, SandboxGone):
            raise
        return False


def _run(inside: Inside, commands: list[list[str]]) -> None:
    """The protocol has no call that makes a link or sets a mode."""
    while commands:
        script = "set -e"
        while commands and len(script) < SCRIPT_BYTES:
            script += f"\n{shlex.join(commands.pop(0))}"
        events = list(inside.run(["/bin/sh", "-c", script]))
        if events[-1] != Ended(0):
            said = b"".join(each.data for each in events if isinstance(each, Output)).decode(errors="replace")
            raise RametError(f"The files were copied, but not all links and modes: {said.strip()[:500]}")


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for child in sorted(path.iterdir()):
        yield child, (status := child.lstat())
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(child)


def upload(inside: Inside, source: str, target: str) -> None:
    target = inside.absolute(target)
    if source == "-":
        return inside.write(target, _chunks(sys.stdin.buffer))
    if not (root := Path(source)).exists():
        raise InvalidRequest(f"There is no file or directory {source!r} here.")
    if (
        root.name not in ("", "..")
        and not source.endswith("/.")
        and (target[-1] == "/" or _is_directory(inside, target))
    ):
        target = posixpath.join(target, root.name)
    found, afterwards = [(root, root.stat()), *(_walk(root) if root.is_dir() else ())], []
    with _progress(sum(status.st_size for _, status in found if stat.S_ISREG(status.st_mode))) as counted:
        for path, status in found:
            there = posixpath.normpath(posixpath.join(target, path.relative_to(root)))
            if any("\ud800" <= each <= "\udfff" for each in there):
                raise InvalidRequest(f"The name of {str(path)!r} is not UTF-8. Pipe a tar to `ramet exec` instead.")
            if stat.S_ISDIR(status.st_mode):
                afterwards.append(["mkdir", "-p", there])
            elif stat.S_ISLNK(status.st_mode):
                afterwards.append(["ln", "-sfn", "--", str(path.readlink()), there])
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    inside.write(there, counted(_chunks(file)))
                if (mode := status.st_mode & 0o777) not in (0o644, 0o664):
                    afterwards.append(["chmod", f"{mode:o}", there])
            else:
                _skip(path)
    return _run(inside, afterwards)


def _place(root: Path, top: str, entry: Json) -> Path:
    path = PurePosixPath(entry["path"])
    if not path.is_relative_to(top) or ".." in path.parts or path == PurePosixPath(top):
        raise RametError(f"The sandbox listed {entry['path']!r}, which is not under {top!r}.")
    relative = path.relative_to(top)
    if any((root / parent).is_symlink() for parent in relative.parents[:-1]):
        raise RametError(f"Nothing is written to {str(root / relative)!r}, as the way there leads through a link.")
    return root / relative


def _link_target(top: str, entry: Json) -> str:
    """The protocol gives it resolved. One that stays within the tree must go on doing so."""
    target = str(entry["symlinkTarget"])
    is_within = PurePosixPath(target).is_relative_to(top)
    return posixpath.relpath(target, posixpath.dirname(entry["path"])) if is_within else target


def _fetch(inside: Inside, entry: Json, path: Path, counted: Counted) -> None:
    with replacing(path, durable=False) as file:  # So a copy that fails leaves what was there.
        file.writelines(counted(inside.read(entry["path"])))
        os.fchmod(file.fileno(), entry["mode"] & 0o755 | 0o600)


def download(inside: Inside, source: str, target: str) -> None:
    if target == "-":
        sys.stdout.buffer.writelines(inside.read(inside.absolute(source)))
        return
    top, root = inside.stat(inside.absolute(source)), Path(target)
    name = posixpath.basename(source.rstrip("/"))  # The user's word for it, and not the sandbox's.
    if (root.is_dir() or target.endswith("/")) and name not in ("", ".", "..", "~"):
        root /= name
    root.parent.mkdir(parents=True, exist_ok=True)
    if top["type"] != "FILE_TYPE_DIRECTORY":
        with _progress(int(top["size"])) as counted:
            _fetch(inside, top, root, counted)
        return
    entries = inside.listing(top["path"])
    root.mkdir(exist_ok=True)
    with _progress(sum(int(each["size"]) for each in entries if each["permissions"][0] == "-")) as counted:
        for entry in entries:
            path, kind = _place(root, top["path"], entry), entry["permissions"][0]
            if kind == "d":
                path.mkdir(exist_ok=True)
            elif kind == "l":
                path.unlink(missing_ok=True)
                path.symlink_to(_link_target(top["path"], entry))
            elif kind == "-":
                _fetch(inside, entry, path, counted)
            else:
                _skip(entry["path"])

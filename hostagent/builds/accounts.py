"""A guest's accounts. They are made by editing its files, since an image need not have useradd, or any program."""

import re
import stat
import time
from dataclasses import dataclass
from itertools import count
from typing import Self

from hostagent.builds.errors import StepFailed
from hostagent.guest.client import Guest
from hostagent.images.entries import Entry, Kind
from hostagent.images.unpacker import unpack
from hostagent.templates.shell import abridged, find, read_bytes, write_bytes

FIRST_ID = 1000
MAX_SKELETON_ENTRIES = 64
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    home: str

    @property
    def ids(self) -> str:
        return f"{self.uid}:{self.gid}"


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) and int(text) < 2**32 - 1 else None


async def _rows(guest: Guest, path: str) -> list[list[str]]:
    return [line.split(":") for line in (await read_bytes(guest, path) or b"").decode(errors="replace").splitlines()]


async def append_line(guest: Guest, path: str, line: str, *, create: bool = True) -> None:
    """The file keeps its owner and its mode."""
    content = await read_bytes(guest, path)
    if content is not None:
        entry = await guest.stat("root", path)
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        await write_bytes(guest, path, content + separator + f"{line}\n".encode(), f"{entry.owner}:{entry.group}")
    elif create:
        await guest.remove("root", path)  # It may be a link that leads nowhere.
        await write_bytes(guest, path, f"{line}\n".encode())


class Accounts:
    def __init__(self, guest: Guest, passwd: list[list[str]], group: list[list[str]]) -> None:
        self._guest = guest
        self._users: dict[str, Account] = {}
        self._groups: dict[str, int] = {}
        for row in passwd:
            if len(row) >= 6 and (uid := _number(row[2])) is not None and (gid := _number(row[3])) is not None:
                self._users.setdefault(row[0], Account(uid, gid, row[5] or "/"))
        for row in group:
            if len(row) >= 3 and (gid := _number(row[2])) is not None:
                self._groups.setdefault(row[0], gid)

    @classmethod
    async def read(cls, guest: Guest) -> Self:
        return cls(guest, await _rows(guest, "/etc/passwd"), await _rows(guest, "/etc/group"))

    def find(self, wanted: str) -> Account:
        """`wanted` is as Docker has it: a name or a number, and maybe a colon and a group."""
        name, _, group = wanted.partition(":")
        if (uid := _number(name)) is not None:
            found = next((user for user in self._users.values() if user.uid == uid), Account(uid, 0, "/"))
        elif name in self._users or name in ("", "root"):
            found = self._users.get(name or "root", Account(0, 0, "/"))
        else:
            raise StepFailed(f"The template has no user '{abridged(name)}'.")
        gid = self._groups.get(group, 0 if group == "root" else _number(group)) if group else found.gid
        if gid is None:
            raise StepFailed(f"The template has no group '{abridged(group)}'.")
        return Account(found.uid, gid, found.home)

    def owner(self, wanted: str) -> Account:
        """As for COPY --chown, where a number alone is the group's too."""
        return self.find(wanted if _number(wanted) is None else f"{wanted}:{wanted}")

    async def ensure(self, wanted: str) -> bool:
        """Make the account if it is named and missing. Returns whether it was."""
        name = wanted.partition(":")[0]
        is_missing = bool(name) and name not in self._users and _number(name) is None
        if is_missing:
            await self._add(name)
        self.find(wanted)
        return is_missing

    async def _add(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise StepFailed(f"'{abridged(name)}' cannot be the name of a user.")
        guest, taken = self._guest, {*self._groups.values(), *(user.uid for user in self._users.values())}
        uid = 0 if name == "root" else next(number for number in count(FIRST_ID) if number not in taken)
        account = Account(uid, self._groups.get(name, uid), "/root" if name == "root" else f"/home/{name}")
        bash = await find(guest, "/bin/bash")
        shell = "/bin/bash" if bash and stat.S_ISREG(bash.followed_mode) else "/bin/sh"
        await append_line(guest, "/etc/passwd", f"{name}:x:{account.ids}::{account.home}:{shell}")
        await append_line(guest, "/etc/shadow", f"{name}:*:{int(time.time()) // 86400}:0:99999:7:::", create=False)
        if name not in self._groups:
            await append_line(guest, "/etc/group", f"{name}:x:{account.gid}:")
            await append_line(guest, "/etc/gshadow", f"{name}:!::", create=False)
        self._users[name], self._groups[name] = account, account.gid
        home = Entry.directory(account.home, 0o755 if uid else 0o700, account.uid, account.gid)
        await unpack(guest, [home, *await self._skeleton(account)])

    async def _skeleton(self, account: Account) -> list[Entry]:
        """Copies of what /etc/skel has and the home lacks."""
        guest, entries = self._guest, list[Entry]()
        top = await find(guest, "/etc/skel")
        listed = await guest.list_directory("root", "/etc/skel", 4) if top and stat.S_ISDIR(top.mode) else []
        for source in listed[:MAX_SKELETON_ENTRIES]:
            path, mode = account.home + source.path.removeprefix("/etc/skel"), stat.S_IMODE(source.mode)
            if await find(guest, path):
                continue
            if stat.S_ISDIR(source.mode):
                entries.append(Entry.directory(path, mode, account.uid, account.gid))
            elif stat.S_ISLNK(source.mode):
                entries.append(Entry(path, Kind.SYMLINK, uid=account.uid, gid=account.gid, target=source.target))
            elif stat.S_ISREG(source.mode):
                content = await read_bytes(guest, source.path) or b""
                entries.append(Entry.file(path, content, mode, account.uid, account.gid))
        return entries

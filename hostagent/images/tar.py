"""Reads tar streams that nobody vouches for: ustar, GNU and pax, with their sparse files.

Python's tarfile reads a header of any size into memory, keeps every member, and takes damage for the archive's end.
"""

import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from hostagent.images.blobs import BadArchive, Blob
from hostagent.images.entries import Entry, Kind
from ramet.errors import OverLimit
from ramet.files import MIB

BLOCK = 512
MAX_HEADER_BYTES = MIB
MAX_ID = 2**32 - 2
# name, mode, uid, gid, size, mtime, checksum, type, link, magic, major, minor, prefix
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s66x8s8s155s12x")
_KINDS = {
    **dict.fromkeys((b"0", b"\0", b"7", b"S"), Kind.FILE),
    b"1": Kind.HARD_LINK,
    b"2": Kind.SYMLINK,
    b"3": Kind.CHARACTER,
    b"4": Kind.BLOCK,
    b"5": Kind.DIRECTORY,
    b"6": Kind.FIFO,
}
_GNU_LONG = {b"L": b"path", b"K": b"linkpath"}
_XATTR, _SPARSE_MAP = b"SCHILY.xattr.", b"GNU.sparse.map"
_TIME = re.compile(rb"(-?)([0-9]{1,18})(?:\.([0-9]*))?")

Extended = dict[bytes, bytes]


def _malformed(what: str) -> BadArchive:
    return BadArchive(f"The archive is not a sound tar: {what}.")


def _decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 18:
        raise _malformed("a number in a header is not one")
    return int(text)


def _number(field: bytes, *, signed: bool = False) -> int:
    """Octal, or binary if the top bit is set."""
    try:
        if field[0] & 0x80:
            value = int.from_bytes(field, signed=True) if field[0] & 0x40 else int.from_bytes(field[1:])
        else:
            value = int(field.strip(b" \0").partition(b"\0")[0] or b"0", 8)
    except ValueError:
        raise _malformed("a number in a header is not one") from None
    if abs(value) >> 62 or (value < 0 and not signed):
        raise _malformed("a number in a header is out of range")
    return value


def _nanoseconds(text: bytes) -> int:
    if not (found := _TIME.fullmatch(text)):
        raise _malformed("a time in a header is not one")
    return int(found[1] + found[2] + (found[3] or b"")[:9].ljust(9, b"0"))


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _pax_records(data: bytes) -> Extended:
    records, sparse, at = {}, [], 0
    while at < len(data) and data[at]:
        length, space, _ = data[at : at + 20].partition(b" ")
        end = at + _decimal(length)
        key, equals, value = data[at + len(length) + 1 : end].partition(b"=")
        if not (space and equals and value.endswith(b"\n")) or end > len(data):
            raise _malformed("a pax header is damaged")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            sparse.append(value[:-1])
        records[key], at = value[:-1], end
    return records | ({_SPARSE_MAP: b",".join(sparse)} if sparse else {})


def _decode(name: bytes) -> str:
    if b"\0" in name:
        raise _malformed("a name holds a NUL")
    return name.decode(errors="surrogateescape")


def inside_root(name: str) -> str:
    path = posixpath.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise BadArchive(f"The archive's entry {name[:200]!r} leads out of its root.")
    return "" if path == "." else path


class Tar:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._chunk, self._at = iter(chunks), b"", 0
        self.offset = 0
        """In the stream. Just after an entry is yielded, it is where that one's data begins."""

    def _pieces(self, size: int, *, may_end: bool = False) -> Iterator[bytes]:
        while size > 0:
            if self._at == len(self._chunk):
                self._chunk, self._at = next(self._chunks, b""), 0
                if not self._chunk and may_end:
                    return
                if not self._chunk:
                    raise _malformed("it is cut short")
            piece = self._chunk[self._at : self._at + size]
            self._at, self.offset, size = self._at + len(piece), self.offset + len(piece), size - len(piece)
            yield piece

    def _read(self, size: int, *, may_end: bool = False) -> bytes:
        return b"".join(self._pieces(size, may_end=may_end))

    def __iter__(self) -> Iterator[Entry]:
        extended: Extended = {}
        extended_bytes = 0
        # Some writers leave out the last file's padding, and the empty blocks after it.
        while (block := self._read(-self.offset % BLOCK + BLOCK, may_end=True)[-BLOCK:]).strip(b"\0"):
            if self.offset % BLOCK or len(block) < BLOCK:
                raise _malformed("it is cut short")
            if block[148:156].strip(b" \0").lstrip(b"0") != b"%o" % (sum(block) - sum(block[148:156]) + 8 * ord(" ")):
                raise _malformed("a header does not match its checksum")
            flag, size = block[156:157], _number(block[124:136])
            if flag in b"xgLK":
                extended_bytes += BLOCK + size
                if extended_bytes > MAX_HEADER_BYTES:
                    raise _malformed(f"an entry has over {MAX_HEADER_BYTES} bytes of headers")
                data = self._read(size)
                if flag != b"g":
                    extended |= _pax_records(data) if flag == b"x" else {_GNU_LONG[flag]: _text(data)}
                continue
            entry, end = self._entry(block, extended, _decimal(extended[b"size"]) if b"size" in extended else size)
            yield entry
            for _ in self._pieces(end - self.offset):
                pass
            extended, extended_bytes = {}, 0

    def _entry(self, block: bytes, extended: Extended, size: int) -> tuple[Entry, int]:
        """With the offset at which its data ends."""
        name, mode, uid, gid, _, mtime, _, flag, link, magic, major, minor, prefix = _HEADER.unpack(block)
        name = _text(prefix) + b"/" + _text(name) if magic == b"ustar\0" and prefix[0] else _text(name)
        path = _decode(extended.get(b"GNU.sparse.name") or extended.get(b"path") or name)
        target = _decode(extended.get(b"linkpath") or _text(link))
        if flag not in _KINDS:
            raise _malformed(f"the entry {path[:200]!r} is of the unknown type {flag.decode('latin-1')!r}")
        kind = Kind.DIRECTORY if flag in b"0\0" and path.endswith("/") and not size else _KINDS[flag]
        owner = [_decimal(extended[k]) if k in extended else _number(v) for k, v in ((b"uid", uid), (b"gid", gid))]
        device = (_number(major), _number(minor)) if kind in (Kind.CHARACTER, Kind.BLOCK) else (0, 0)
        if max(*owner, *device) > MAX_ID:
            raise _malformed(f"the owner or the device number of {path[:200]!r} is out of range")
        size, data, end = self._content(block, extended, size) if kind == Kind.FILE else (0, (), self.offset)
        entry = Entry(
            inside_root(path),
            kind,
            _number(mode) & 0o7777,
            uid=owner[0],
            gid=owner[1],
            mtime_ns=_nanoseconds(extended[b"mtime"]) if b"mtime" in extended else _number(mtime, signed=True) * 10**9,
            target=inside_root(target) if kind == Kind.HARD_LINK else target,
            size=size,
            data=data,
            xattrs={key.removeprefix(_XATTR): value for key, value in extended.items() if key.startswith(_XATTR)},
            device=device,
        )
        return entry, end

    def _content(self, block: bytes, extended: Extended, stored: int) -> tuple[int, Iterable[bytes | int], int]:
        """A file's size, its data, and where that ends in the stream."""
        end = self.offset + stored
        if block[156:157] == b"S":
            size, numbers = _number(block[483:495]), self._old_sparse_map(block)
            end = self.offset + stored
        elif real_size := extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size"):
            texts = self._leading_sparse_map() if b"GNU.sparse.major" in extended else extended.get(_SPARSE_MAP, b"")
            size, numbers = _decimal(real_size), [_decimal(text) for text in texts.replace(b",", b" ").split()]
        else:
            return stored, self._pieces(stored), end
        stretches = list(zip(numbers[::2], numbers[1::2], strict=False))
        bounds = [0, *(bound for at, length in stretches for bound in (at, at + length)), size]
        if bounds != sorted(bounds) or sum(numbers[1::2]) != end - self.offset:
            raise _malformed("a sparse file's map does not fit its data")
        return size, self._with_holes(stretches), end

    def _old_sparse_map(self, block: bytes) -> list[int]:
        table, more = bytearray(block[386:482]), block[482]
        while more and len(table) <= MAX_HEADER_BYTES:
            block = self._read(BLOCK)
            table += block[:504]
            more = block[504]
        return [_number(bytes(table[at : at + 12])) for at in range(0, len(table), 12) if table[at]]

    def _leading_sparse_map(self) -> bytes:
        """Version 1.0 puts it before the data: a count of stretches, then two numbers for each, a line apiece."""
        count, _, first = self._read(BLOCK).partition(b"\n")
        blocks, lines = [first], first.count(b"\n")
        while lines < 2 * _decimal(count) and len(blocks) * BLOCK <= MAX_HEADER_BYTES:
            blocks.append(self._read(BLOCK))
            lines += blocks[-1].count(b"\n")
        return _text(b"".join(blocks))

    def _with_holes(self, stretches: list[tuple[int, int]]) -> Iterator[bytes | int]:
        end = 0
        for at, length in stretches:
            yield at - end
            yield from self._pieces(length)
            end = at + length


def read_archive(path: Path, *, max_bytes: int, max_entries: int, limits: str) -> Iterator[Entry]:
    """The entries of a tar that is plain, gzip or zstd. `limits` names the settings that the bounds come from."""

    def bounded(chunks: Iterable[bytes]) -> Iterator[bytes]:
        size = 0
        for chunk in chunks:
            size += len(chunk)
            if size > max_bytes:
                raise OverLimit(f"The archive holds over {max_bytes // MIB} MiB ({limits}).")
            yield chunk

    with path.open("rb") as file:
        chunks = bounded(Blob.whole(file).plain_chunks())
        for count, entry in enumerate(Tar(chunks), start=1):
            if count > max_entries:
                raise OverLimit(f"The archive holds over {max_entries} entries ({limits}).")
            yield entry
        for _ in chunks:  # The compression's checksum comes last.
            pass

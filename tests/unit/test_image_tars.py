"""The tar reader, against what GNU tar and Python write, and against damage."""

import gzip
import os
import random
import subprocess
import tarfile
from contextlib import suppress

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from hostagent.images.blobs import BadArchive
from hostagent.images.chains import MERGED_DEPTH, runs_to_merge
from hostagent.images.entries import Kind
from hostagent.images.tar import Tar, read_archive
from ramet.errors import OverLimit
from ramet.files import MIB
from tests import oci

LONG = "/".join(["d" * 60] * 3) + "/" + "f" * 60
NOT_UTF8 = os.fsdecode(b"caf\xe9\xff")
SAMPLE = oci.tar(
    oci.directory("a"),
    oci.file(LONG, "long", pax_headers={"SCHILY.xattr.user.k": "v"}),
    oci.symlink("a/l", "../b"),
    oci.file("b", "x" * 600),
)


def content(entry):
    return b"".join(map(bytes, entry.data)).ljust(entry.size, b"\0")


def parse(data):
    """In pieces that fit no boundary."""
    return {e.path: (e, content(e)) for e in Tar(data[at : at + 777] for at in range(0, len(data), 777))}


def read(tmp_path, data, max_bytes=64 * MIB, max_entries=100):
    (tmp_path / "archive").write_bytes(data)
    entries = read_archive(tmp_path / "archive", max_bytes=max_bytes, max_entries=max_entries, limits="RAMET_SOME")
    return {entry.path: content(entry) for entry in entries}


@pytest.mark.parametrize(
    "options", ["--format=gnu", "--format=oldgnu", *(f"--format=pax --sparse-version={v}" for v in (0.0, 0.1, 1.0))]
)
def test_what_gnu_tar_writes_is_read_with_its_holes(tmp_path, options):
    with (tmp_path / "sparse").open("wb") as file:
        for number in range(1, 60):  # More than the first blocks of any map hold.
            file.seek(number * 65536)
            file.write(b"%d" % number)
        file.truncate(5 * MIB)
    (tmp_path / LONG).parent.mkdir(parents=True)
    (tmp_path / LONG).write_text("long")
    (tmp_path / NOT_UTF8).hardlink_to(tmp_path / LONG)
    (tmp_path / "link").symlink_to(LONG)
    command = ["tar", "-cS", *options.split(), "--owner=a:3000000000", "--mtime=@-5", "sparse", LONG, NOT_UTF8, "link"]
    data = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    found = parse(data)

    assert len(data) < MIB and found["sparse"][1] == (tmp_path / "sparse").read_bytes()
    assert (found[LONG][0].uid, found[LONG][0].mtime_ns, found[LONG][1]) == (3_000_000_000, -5 * 10**9, b"long")
    assert (found[NOT_UTF8][0].kind, found[NOT_UTF8][0].target) == (Kind.HARD_LINK, LONG)
    assert (found["link"][0].kind, found["link"][0].target) == (Kind.SYMLINK, LONG)


def test_ustar_prefixes_fractions_of_seconds_and_binary_attributes():
    assert parse(oci.tar(oci.file(LONG[100:], "x"), format=tarfile.USTAR_FORMAT))[LONG[100:]][1] == b"x"
    value = b"\x01\0\n\xff=\n"
    headers = {"SCHILY.xattr.security.capability": os.fsdecode(value), "mtime": "12.000000345"}
    entry, _ = parse(oci.tar(oci.file("f", pax_headers=headers)))["f"]
    assert (entry.xattrs, entry.mtime_ns) == ({b"security.capability": value}, 12_000_000_345)


def test_names_are_made_relative_and_none_leads_out():
    names = ["./", "/etc//passwd", "a/../b", "//c/./d/"]
    assert list(parse(oci.tar(*map(oci.directory, names)))) == ["", "etc/passwd", "b", "c/d"]
    for member in (oci.file("../x"), oci.file("/a/../../x"), oci.file(".."), oci.hard_link("x", "../../etc/shadow")):
        with pytest.raises(BadArchive, match="leads out of its root"):
            parse(oci.tar(member))


def test_an_archive_may_lack_its_padding_but_no_data():
    whole = oci.tar(oci.file("f", "x" * 600))
    for size in (1112, 1200, 1536, 2048):
        assert parse(whole[:size])["f"][1] == b"x" * 600
    for size in (100, 512, 1111):
        with pytest.raises(BadArchive, match="cut short"):
            parse(whole[:size])


def test_every_compression_is_read_in_all_its_frames_and_damage_is_noticed(tmp_path):
    halves, expected = (SAMPLE[:1000], SAMPLE[1000:]), read(tmp_path, SAMPLE)
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    assert expected[LONG] == b"long"
    assert read(tmp_path, b"".join(map(gzip.compress, halves))) == expected
    assert read(tmp_path, b"".join(skippable + zstandard.compress(half) for half in halves)) == expected
    packed = gzip.compress(SAMPLE)
    for damaged in (packed[:-9], packed[:-8] + bytes(8), zstandard.compress(SAMPLE)[:4] + b"\xff" * 99, b"text" * 999):
        with pytest.raises(BadArchive):
            read(tmp_path, damaged)


def test_bombs_meet_a_limit_that_is_named(tmp_path):
    with pytest.raises(OverLimit, match=r"over 1 MiB \(RAMET_SOME\)"):
        read(tmp_path, gzip.compress(oci.tar(oci.file("zeros", bytes(8 * MIB)))), max_bytes=MIB)
    with pytest.raises(OverLimit, match=r"over 3 entries \(RAMET_SOME\)"):
        read(tmp_path, SAMPLE, max_entries=3)
    with pytest.raises(BadArchive, match="bytes of headers"):
        parse(oci.tar(oci.file("f", pax_headers={"comment": "x" * 2 * MIB})))


@given(st.lists(st.tuples(st.integers(0, 4095), st.binary(min_size=1, max_size=12)), max_size=4))
def test_any_damage_gives_sound_entries_or_a_clear_error(changes):
    data = bytearray(SAMPLE)
    for at, new in changes:
        data[at : at + len(new)] = new
    for at in range(0, len(data), 512):  # So that the damage gets past the checksums.
        if SAMPLE[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(bytes(data[at : at + 512]))[0]
    with suppress(BadArchive):
        for entry in Tar([bytes(data)]):
            assert ".." not in entry.path.split("/") and min(entry.size, entry.uid, entry.gid) >= 0


def test_merging_a_deep_chain_copies_none_of_its_large_layers():
    sizes = [random.Random(number).randint(1, 9) for number in range(17)]
    large = (1, 2, 7, 12)
    for at in large:
        sizes[at] = 1000
    runs = runs_to_merge(sizes)
    assert len(runs) == MERGED_DEPTH and [at for run in runs for at in run] == list(range(17))
    assert all(range(at, at + 1) in runs for at in large)

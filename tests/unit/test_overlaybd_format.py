"""overlaybd's layer format as Ramet writes and merges it: against a model, and against overlaybd's own programs."""

import asyncio
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.disks import lsmt
from hostagent.disks.lsmt import SECTOR
from hostagent.disks.overlaybd import OverlaybdDisks
from ramet.config import Settings
from ramet.errors import CorruptData
from ramet.files import MIB

PROGRAMS = Path(os.environ.get("RAMET_TEST_OVERLAYBD_DIR") or "/opt/overlaybd/bin")
needs_programs = pytest.mark.skipif(
    not (PROGRAMS / "overlaybd-commit").exists(),
    reason=f"overlaybd's programs are not in {PROGRAMS}; RAMET_TEST_OVERLAYBD_DIR names another place",
)

# A layer is a row of stretches, each of some sectors that it leaves alone, fills or zeroes.
stretches = st.lists(st.tuples(st.sampled_from(["skip", "data", "zeros"]), st.integers(1, 40)), max_size=12)


@pytest.fixture
def disks(tmp_path):
    return OverlaybdDisks(Settings(home=tmp_path / "unused"), tmp_path / "unused")


def pieces_of(row, seed):
    at, generator = 0, random.Random(seed)
    for kind, sectors in row:
        if kind != "skip":
            yield at, generator.randbytes(sectors * SECTOR) if kind == "data" else sectors * SECTOR
        at += sectors * SECTOR


def paint(disk, pieces):
    for at, data in pieces:
        data = bytes(data)
        disk[at : at + len(data)] = data
    return disk


def content(layers, size=MIB):
    return paint(bytearray(size), lsmt.read_chain(layers))


@given(st.lists(stretches, min_size=2, max_size=5), st.sampled_from([0, 1]))
def test_a_squashed_chain_reads_as_its_layers_did_and_holds_no_dead_data(rows, keep):
    with tempfile.TemporaryDirectory() as name:
        directory, expected = Path(name), bytearray(MIB)
        layers, merged = [directory / str(number) for number in range(len(rows))], directory / "merged"
        for number, row in enumerate(rows):
            lsmt.write_layer(layers[number], pieces_of(row, number), MIB)
            paint(expected, pieces_of(row, number))
        asyncio.run(OverlaybdDisks(Settings(), directory).squash(layers, keep, merged, 1))
        assert content(layers) == content([*layers[:keep], merged]) == expected
        live = sum(any(expected[at : at + SECTOR]) for at in range(0, 480 * SECTOR, SECTOR))
        assert merged.stat().st_size <= live * SECTOR + 2 * lsmt.HEADER_SIZE + 4 * SECTOR


def sparse_image(path):
    """With a run too long for one extent, written zeros, a hole, and an end inside a sector."""
    with path.open("wb") as file:
        file.write(random.Random(0).randbytes(17 * MIB) + bytes(3 * MIB) + b"after the zeros")
        file.seek(30 * MIB)
        file.write(b"after the hole")
    return path.read_bytes().ljust(32 * MIB, b"\0")


async def test_an_imported_image_keeps_its_data_and_drops_its_zeros(disks, tmp_path):
    expected = sparse_image(tmp_path / "raw")
    await disks.import_raw(tmp_path / "raw", tmp_path / "layer")
    assert content([tmp_path / "layer"], 32 * MIB) == expected
    assert (tmp_path / "layer").stat().st_size < 17 * MIB + 32 * 1024
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("damage", ["unsealed", "cut short", "index"])
async def test_squashing_a_damaged_layer_names_it_and_leaves_nothing(disks, tmp_path, damage):
    layer = tmp_path / "disk-bad"
    lsmt.write_layer(layer, [(0, b"x" * SECTOR)], MIB)
    whole, entry_at = layer.read_bytes(), lsmt.HEADER_SIZE + SECTOR
    damaged = {
        "unsealed": whole[:entry_at],
        "cut short": whole[:-SECTOR],
        "index": whole[: entry_at + 8] + b"\xff" + whole[entry_at + 9 :],
    }
    layer.write_bytes(damaged[damage])
    with pytest.raises(CorruptData, match="disk-bad is corrupt"):
        await disks.squash([layer], 0, tmp_path / "merged", 1)
    assert list(tmp_path.iterdir()) == [layer]


def overlaybd(program, *arguments):
    subprocess.run([PROGRAMS / f"overlaybd-{program}", *arguments], check=True, capture_output=True)


@needs_programs
async def test_overlaybd_rewrites_our_layers_and_we_read_its_result(disks, tmp_path):
    expected = bytearray(sparse_image(tmp_path / "raw"))
    await disks.import_raw(tmp_path / "raw", tmp_path / "bottom")
    changes = [(SECTOR, b"y" * SECTOR), (MIB, 9 * MIB), (10 * MIB, b"z" * 8192)]
    lsmt.write_layer(tmp_path / "top", changes, 32 * MIB)
    for name in ("bottom", "top"):
        overlaybd("commit", "--commit_sealed", tmp_path / name, tmp_path / f"{name}.theirs")
    assert content([tmp_path / "bottom.theirs", tmp_path / "top.theirs"], 32 * MIB) == paint(expected, changes)


@needs_programs
def test_our_empty_upper_is_overlaybds_but_for_its_uuid(tmp_path):
    lsmt.create_upper(tmp_path / "data", tmp_path / "index", 8192 * MIB)
    overlaybd("create", tmp_path / "data.theirs", tmp_path / "index.theirs", "8")
    for name in ("data", "index"):
        ours, theirs = (tmp_path / name).read_bytes(), (tmp_path / f"{name}.theirs").read_bytes()
        assert ours[:56] + ours[93:] == theirs[:56] + theirs[93:]

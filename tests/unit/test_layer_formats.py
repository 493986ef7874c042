"""The two formats in which a snapshot's bytes are kept: memory layers and blobs."""

import io
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostagent.memory.clone import clone
from hostagent.memory.layer import PAGE_SIZE, PackedPages, Span, apply_layer, squash_layers, write_layer
from ramet.blobs.directory import DirectoryStore
from ramet.blobs.format import CHUNK_SIZE, Blob, pack
from ramet.errors import CorruptData

PAGES = 600


def page(seed):
    return random.Random(seed).randbytes(PAGE_SIZE) if seed else bytes(PAGE_SIZE)


# Each step writes some runs of pages. Few seeds, so that zeros and unchanged pages are common.
writes = st.lists(st.tuples(st.integers(0, PAGES - 1), st.integers(1, 300), st.integers(0, 3)), max_size=6)


def zeros(path):
    with path.open("wb") as file:
        file.truncate(PAGES * PAGE_SIZE)
    return path


@given(st.lists(writes, min_size=2, max_size=5))
def test_layers_rebuild_memory_and_hold_only_what_changed(steps):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        memory, touched = [page(0)] * PAGES, set()
        files, layers = [zeros(directory / "zeros")], []
        for step, runs in enumerate(steps):
            before = list(memory)
            for first, count, seed in runs:
                numbers = range(first, min(first + count, PAGES))
                memory[numbers.start : numbers.stop] = [page(seed)] * len(numbers)
                touched.update(numbers)
            # As QEMU does, yield every page that was ever written.
            pages = PackedPages([Span(n, 1) for n in sorted(touched)], b"".join(memory[n] for n in sorted(touched)))
            layers.append(directory / f"layer{step}")
            changed = write_layer(layers[-1], pages.pieces(), files[-1])
            different = [new for old, new in zip(before, memory, strict=True) if old != new]
            assert changed == len(different) * PAGE_SIZE
            assert layers[-1].stat().st_size // PAGE_SIZE - 1 - sum(map(any, different)) in (0, 1, 2)
            files.append(directory / f"memory{step}")
            clone(files[-2], files[-1])
            apply_layer(layers[-1], files[-1])
            assert files[-1].read_bytes() == b"".join(memory)

        squash_layers(layers[1:], files[1], files[-1], directory / "merged")
        apply_layer(directory / "merged", files[1])
        assert files[1].read_bytes() == b"".join(memory)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"X" + data[1:], "header"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2"),
        (lambda data: data[:-1], "sizes"),
        (lambda data: data[:-16] + PAGES.to_bytes(8, "little") + data[-8:], "runs"),
    ],
)
def test_a_damaged_memory_layer_is_refused(tmp_path, damage, complaint):
    layer, memory = tmp_path / "layer", zeros(tmp_path / "memory")
    write_layer(layer, [(3, page(1))], memory)
    layer.write_bytes(damage(layer.read_bytes()))
    with pytest.raises(CorruptData, match=complaint):
        apply_layer(layer, memory)
    assert not any(memory.read_bytes())


contents = st.builds(
    lambda runs, tail: b"".join(page(seed) * count for seed, count in runs) + tail,
    st.lists(st.tuples(st.integers(0, 6), st.integers(1, 200)), max_size=5),
    st.binary(max_size=50),
)


@given(contents, st.none() | contents)
def test_a_blob_reads_back_chunk_by_chunk(content, lent):
    with tempfile.TemporaryDirectory() as name:
        store, lender = DirectoryStore(Path(name)), None if lent is None else io.BytesIO(lent)
        blob = Blob(store, "a/b", pack(store, "a/b", io.BytesIO(content), lender))
        assert (blob.size, b"".join(blob.chunks(lender))) == (len(content), content)
        if content:
            last = (len(content) - 1) // CHUNK_SIZE
            assert blob.chunk(last, lender) == content[last * CHUNK_SIZE :]


@given(contents, st.integers(0), st.integers(1, 255), st.booleans())
def test_a_damaged_blob_never_yields_wrong_bytes(content, where, flip, truncate):
    with tempfile.TemporaryDirectory() as name:
        store, path = DirectoryStore(Path(name)), Path(name, "a/b")
        pack(store, "a/b", io.BytesIO(content))
        stored = bytearray(path.read_bytes())
        where %= len(stored)
        stored[where] ^= flip
        path.write_bytes(stored[:where] if truncate else stored)
        try:
            read = b"".join(Blob(store, "a/b").chunks())
        except CorruptData:
            return
        assert read == content  # Zstandard has header bits that change nothing.


def test_pages_that_the_lender_has_are_not_stored_again(tmp_path):
    store, pages = DirectoryStore(tmp_path), [page(seed) for seed in range(1, 400)]
    content, lender = b"".join(reversed(pages)), io.BytesIO(b"".join(pages))
    pack(store, "a/b", io.BytesIO(content), lender)
    assert store.size("a/b") < len(content) / 100
    with pytest.raises(CorruptData, match="hash"):
        Blob(store, "a/b").chunk(0, io.BytesIO(content))


def test_a_blob_that_was_swapped_for_another_is_refused(tmp_path):
    store = DirectoryStore(tmp_path)
    digest = pack(store, "a/b", io.BytesIO(b"one"))
    pack(store, "a/b", io.BytesIO(b"two"))
    with pytest.raises(CorruptData, match="not the blob that the manifest names"):
        Blob(store, "a/b", digest)


def test_pages_that_became_zero_take_no_room_in_a_layer_or_in_a_memory_file(tmp_path):
    memory = zeros(tmp_path / "memory")
    memory.write_bytes(page(1) * PAGES)
    write_layer(tmp_path / "layer", [(0, bytes(512 * PAGE_SIZE))], memory)
    apply_layer(tmp_path / "layer", memory)
    assert memory.read_bytes() == bytes(512 * PAGE_SIZE) + page(1) * (PAGES - 512)
    assert (tmp_path / "layer").stat().st_size < 2 * PAGE_SIZE
    assert memory.stat().st_blocks * 512 < (PAGES - 500) * PAGE_SIZE

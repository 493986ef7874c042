"""Keeping, reopening and collecting snapshots, with layers that are plain bytes."""

import os

import pytest

from hostagent.snapshots.layers import Layers, new_layer
from hostagent.snapshots.manifest import DiskImage, Manifest
from hostagent.snapshots.repository import Snapshots
from ramet.blobs.directory import DirectoryStore
from ramet.errors import CorruptData
from ramet.wire import Resources


class Home:
    def __init__(self, root):
        self.root, self.store = root, DirectoryStore(root / "blobs")
        self.layers = Layers(root / "layers", self.store, cache_bytes=0)
        self.snapshots = Snapshots(root / "snapshots", self.store, self.layers)
        self.snapshots.load()

    def layer(self, content, lender=None):
        layer = new_layer("test", lender)
        self.layers.path(layer).write_bytes(content)
        return layer

    def add(self, name, *layers):
        size = Resources(cpu_count=1, memory_mb=128, disk_mb=1)
        self.snapshots.add(Manifest(id=name, resources=size, disk=DiskImage(format="test", layers=layers)))

    async def read(self, name):
        layers = self.snapshots.get(name).layers
        with self.layers.pin(layers):
            await self.layers.fetch(layers)
            return [self.layers.path(layer).read_bytes() for layer in layers]

    async def close(self):
        await self.snapshots.close()
        await self.layers.close()

    async def reopen(self):
        await self.close()
        return Home(self.root)

    def layer_files(self):
        return {path.name for path in self.root.glob("**/layers/*")}


async def test_only_persisted_snapshots_outlive_the_process_and_local_layers_are_never_evicted(tmp_path):
    home = Home(tmp_path)
    kept = home.layer(b"kept")
    home.add("pause", kept)
    home.add("fork", kept, home.layer(b"passing"))
    await home.snapshots.persist("pause")
    home.layers.evict()
    home = await home.reopen()
    assert ("fork" in home.snapshots, await home.read("pause"), home.layer_files()) == (False, [b"kept"], {kept.id})
    await home.close()


async def test_a_layer_goes_with_its_last_user(tmp_path):
    home = Home(tmp_path)
    shared, own = home.layer(b"shared"), home.layer(b"own")
    home.add("parent", shared, own)
    home.add("child", shared)
    await home.snapshots.upload("parent")
    with home.layers.pin([own]):
        await home.snapshots.delete("parent")
        await home.layers.collected()
        assert home.layer_files() == {shared.id, own.id}
    await home.layers.collected()
    assert home.layer_files() == {shared.id}


async def test_an_evicted_lender_that_no_manifest_lists_still_serves_after_a_restart(tmp_path):
    home, page = Home(tmp_path), os.urandom(4096)
    borrower = home.layer(page * 2, lender=home.layer(page))
    home.add("first", borrower)
    await home.snapshots.upload("first")
    home.layers.evict()
    home = await home.reopen()
    assert list(tmp_path.glob("layers/*")) == []
    home.add("second", borrower, home.layer(b"more"))
    await home.snapshots.upload("second")
    assert await home.read("second") == [page * 2, b"more"]


async def test_a_manifest_from_a_later_release_is_refused_and_its_layers_are_left_alone(tmp_path):
    home = Home(tmp_path)
    layer = home.layer(b"precious")
    home.add("later", layer)
    await home.snapshots.persist("later")
    path = tmp_path / "snapshots/later"
    assert path.read_bytes().startswith(b'{"ramet_snapshot":1,')
    path.write_bytes(path.read_bytes().replace(b":1,", b":2,", 1))
    home = await home.reopen()
    with pytest.raises(CorruptData, match="format version 2"):
        home.snapshots.get("later")
    assert home.layer_files() == {layer.id}

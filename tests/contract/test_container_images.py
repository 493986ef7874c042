"""Container images become disks that real VMs boot, on whichever engine and disk back end this host has."""

import asyncio
import gzip
import os
import random
import struct
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from hostagent.images import chains, ordinary
from hostagent.images.entries import Entry
from hostagent.images.tar import read_archive
from hostagent.images.unpacker import UnpackFailed, unpack
from ramet.build_wire import BadImage
from ramet.files import MIB
from tests import oci
from tests.imagehost import ImageHost, sh
from tests.oci import directory, file, hard_link, layer, opaque, symlink, whiteout
from tests.registry import Registry

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONG = "/".join(["n" * 250] * 8)
# Version 2, effective, with CAP_DAC_OVERRIDE permitted.
READS_ANYTHING = {"SCHILY.xattr.security.capability": os.fsdecode(struct.pack("<5I", 0x02000001, 2, 0, 0, 0))}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def host(tmp_path_factory):
    async with ImageHost.open(tmp_path_factory.mktemp("images")) as host:
        yield host


def sparse_layer(place):
    with (place / "sparse").open("wb") as sparse:
        sparse.seek(1 << 33)
        sparse.write(b"far")
        sparse.truncate(1 << 34)
    return oci.Layer(subprocess.run(["tar", "-cS", "sparse"], cwd=place, check=True, capture_output=True).stdout)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def guest(host, tmp_path_factory):
    """Of an image that has everything in it."""
    busybox = Path(oci.program("busybox", "busybox-static")).read_bytes()
    lower = layer(
        *(
            file(f"{name}/old", "old")
            for name in ("gone", "veiled", "veiled/sub", "to-file", "to-link", "merged", "real")
        ),
        *(file(name, "old") for name in ("removed", "to-dir", "implied", "again", "original", "replaced")),
        hard_link("twin", "replaced"),
        *(symlink(name, "real") for name in ("through", "was-link")),
        symlink("absolute", "/../../real"),
        symlink("dangling", "not/yet"),
        symlink("pointer", "real/old"),
        symlink("magic", "/proc/self/root/dev"),
        compression="zstd",
    )
    upper = layer(
        directory("./", 0o751),
        *map(whiteout, ("gone", "removed", "never/was", "proc")),
        file("veiled/sub/before"),
        opaque("veiled"),
        file("veiled/after"),
        file("again", "new"),
        whiteout("again"),
        file("to-file", "new"),
        symlink("to-link", "real"),
        directory("to-dir"),
        file("implied/new"),
        directory("was-link"),
        opaque("was-link"),
        *(file(name, "new") for name in ("through/a", "absolute/b", "dangling/c", "pointer", "replaced", "magic/d")),
        hard_link("linked", "original"),
        directory("merged", 0o2750, uid=5, gid=6, mtime=1234),
        file("merged/setuid", mode=0o4755, uid=70000, gid=80000, mtime=4321),
        symlink("merged/link", "nowhere", uid=7, gid=8, mtime=99),
        oci.member("merged/null", tarfile.CHRTYPE, mode=0o666, devmajor=1, devminor=3),
        oci.member("merged/disk", tarfile.BLKTYPE, mode=0o600, devmajor=259, devminor=300),
        oci.member("merged/pipe", tarfile.FIFOTYPE, mode=0o640),
        file("capable/cat", busybox, 0o755, uid=3, pax_headers=READS_ANYTHING | {"SCHILY.xattr.com.apple.x": "y"}),
        file("capable/secret", "secret", 0o600),
        file(f"long/{LONG}", "long"),
        file(os.fsdecode(b"names/caf\xe9"), "latin"),
        file("zeros", bytes(8 * MIB) + b"end"),
        file("run/lock/made"),
        file("dev"),
        file(".wh..wh.plnk/1.2"),
        compression="",
    )
    image = oci.musl().adding(lower, upper, sparse_layer(tmp_path_factory.mktemp("sparse")))
    async with host.boot(await host.disk(image)) as guest:
        yield guest


async def test_whiteouts_hide_what_lower_layers_have_and_nothing_else(guest):
    assert await sh(guest, "ls -d gone removed never .wh* 2>/dev/null; find veiled was-link | sort; cat again") == (
        "veiled veiled/after veiled/sub veiled/sub/before was-link new"
    )


async def test_an_entry_replaces_what_is_of_another_type_and_never_writes_through_it(guest):
    kinds = await sh(guest, "stat -c %F to-file to-link to-dir implied pointer was-link")
    assert kinds == "regular file symbolic link directory directory regular file directory"
    assert await sh(guest, "for f in real/old twin replaced; do cat $f; echo; done; ls merged/old") == (
        "old old new merged/old"
    )


async def test_links_among_parents_are_followed_within_the_image(guest):
    assert await sh(guest, "ls real not/yet; ls /dev/d 2>/dev/null") == "not/yet: c real: a b old"


async def test_owners_modes_times_devices_and_hard_links(guest):
    assert await sh(guest, "stat -c '%a %u %g %Y' / merged merged/setuid merged/link") == (
        f"751 0 0 {oci.MTIME} 2750 5 6 1234 4755 70000 80000 4321 777 7 8 99"
    )
    assert await sh(guest, "cd merged; stat -c '%A %t %T' null disk pipe") == (
        "crw-rw-rw- 1 3 brw------- 103 12c prw-r----- 0 0"
    )
    assert await sh(guest, "test linked -ef original && stat -c %h linked") == "2"


async def test_a_files_capability_works(guest):
    assert await sh(guest, "cat capable/secret 2>/dev/null || echo no; capable/cat capable/secret", "nobody") == (
        "no secret"
    )


async def test_odd_names_holes_and_a_program_that_needs_musl(guest):
    assert await sh(guest, rf"cat long/{LONG} names/$(printf 'caf\351'); echo; hello") == "longlatin hello from musl"
    script = "stat -c %s sparse zeros; dd if=sparse bs=1 skip=8589934592 count=3 2>/dev/null; tail -c 3 zeros"
    assert await sh(guest, script) == f"{1 << 34} {8 * MIB + 3} farend"
    assert all(int(blocks) < 1024 for blocks in (await sh(guest, "stat -c %b sparse zeros")).split())


async def test_files_are_copied_into_a_guest_that_is_in_use(guest, tmp_path):
    data = random.Random(0).randbytes(MIB)
    (tmp_path / "a").write_bytes(gzip.compress(oci.tar(file("big", data), file("skipped", data), file(".wh.big"))))
    entries = read_archive(tmp_path / "a", max_bytes=8 * MIB, max_entries=9, limits="")
    await sh(guest, "mkdir -m 700 /tmp/in /tmp/kept; ln -s in /tmp/link")
    await unpack(guest, (replace(e, path=f"/tmp/link/new/{e.path}", uid=9) for e in entries if e.path != "skipped"))
    await unpack(guest, [Entry.directory("tmp/link", 0o711), replace(Entry.directory("tmp/kept"), keep_existing=True)])
    assert await sh(guest, "cd /tmp; stat -c %a in kept in/new; cd in/new; ls -A; stat -c %u big; sha256sum <big") == (
        f"711 700 755 .wh.big big 9 {oci.digest_of(data)[7:]} -"
    )
    with pytest.raises(UnpackFailed, match="'/tmp/in': is a directory"):
        await unpack(guest, [Entry.file("tmp/in", data * 4)])
    assert await sh(guest, "(ls -A /dev; ps) | grep [u]npacker") == ""


async def test_images_share_layers_within_a_team_and_each_is_made_once(host, tmp_path):
    common = oci.busybox().adding(layer(file("common")))
    first, second = (common.adding(layer(file("own", name))) for name in ("first", "second"))
    with Registry(tmp_path) as registry:
        async with host.reopened(**registry.settings):
            references = [registry.push("first", first), registry.push("second", second)]
            disks = await asyncio.gather(*(host.disk(reference, team="sharing") for reference in references * 2))
            layers = {oci.digest_of(blob) for image in (first, second) for blob in image.blobs[1:]}
            assert sorted(digest for digest in registry.downloads() if digest in layers) == sorted(layers)
    assert [disk.id for disk in disks[:2]] == [disk.id for disk in disks[2:]]
    ids = [[each.id for each in disk.disk.layers] for disk in disks]
    assert ids[0][:-1] == ids[1][:-1] and ids[0][-1] != ids[1][-1]

    # The cache has outlived its agent, and knows a layer by its content, whatever its compression or source.
    boots = host.boots
    for archive in (oci.docker_archive(first), gzip.compress(oci.oci_archive(oci.Index((first,))))):
        assert (await host.disk(archive, team="sharing")).id == disks[0].id
    assert host.boots == boots

    forged = oci.docker_archive(first).replace(first.layers[0].plain, bytes(len(first.layers[0].plain)))
    with pytest.raises(BadImage, match=r"Layer 1 of 3 .* does not match the digest"):
        await host.disk(forged, team="another")


@pytest.mark.slow
async def test_a_deep_image_keeps_its_large_layers_and_a_disk_that_grows(host, monkeypatch):
    base = oci.busybox().adding(layer(file("large", random.Random(0).randbytes(4 * MIB)), compression=""))
    steps = [layer(file(f"steps/{n}", "x"), whiteout(f"steps/{n - 2}"), file("last", str(n))) for n in range(18)]
    shallow = await host.disk(base, team="deep")
    # As if the disk were all but full, so that it must grow on the way.
    monkeypatch.setattr(ordinary, "SPARE_MB", ordinary.DISK_STEP_MB - 16)
    steps[9] = layer(file("steps/9"), whiteout("steps/7"), file("zeros", bytes(16 * MIB)))
    deep = await host.disk(base.adding(*steps), team="deep")
    assert len(deep.disk.layers) <= chains.MAX_DEPTH and deep.resources.disk_mb == 2 * shallow.resources.disk_mb
    assert {each.id for each in shallow.disk.layers[1:]} <= {each.id for each in deep.disk.layers}
    async with host.boot(deep) as guest:
        assert await sh(guest, "ls steps; cat last") == "16 17 17"
        assert int(await sh(guest, "df -m / | awk 'END { print $2 }'")) > 15000


async def test_a_pull_that_fails_or_is_cancelled_leaves_nothing(host):
    good = layer(file("good", bytes(4 * MIB)))
    await host.disk(oci.Image(()))
    before = await host.holdings()
    with pytest.raises(BadImage, match=r"Layer 2 of 2 .* '/link': no such file"):
        await host.disk(oci.Image((good, layer(hard_link("link", "absent")))))
    assert await host.holdings() == before

    def cancel(line):
        if line.startswith("Layer 2"):
            asyncio.get_running_loop().call_later(0.01, pull.cancel)

    pull = asyncio.create_task(host.disk(oci.Image((good, *oci.busybox().layers)), log=cancel))
    with pytest.raises(asyncio.CancelledError):
        await pull
    assert await host.holdings() == before


@pytest.mark.parametrize(
    ("settings", "members", "cause"),
    [
        ({"max_image_mb": 2}, [file("bomb", bytes(16 * MIB))], "RAMET_MAX_IMAGE_MB"),
        ({"max_image_files": 2}, [file(name) for name in "abc"], "RAMET_MAX_IMAGE_FILES"),
        ({"max_image_layers": 1}, [], "RAMET_MAX_IMAGE_LAYERS"),
        ({}, [file("../../outside")], "leads out of its root"),
        ({}, [file("a/.wh...")], "names no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_layer_is_refused_before_a_vm_sees_it(host, settings, members, cause):
    boots = host.boots
    async with host.reopened(**settings):
        with pytest.raises(BadImage, match=cause):
            await host.disk(oci.Image((layer(*members), layer())))
    assert host.boots == boots


async def test_an_archive_that_is_no_image_says_so(host):
    whole = oci.oci_archive(oci.Image((layer(file("f")),)))
    for archive, cause in [
        (oci.tar(file("bin/sh")), "not `docker export`"),
        (b"text" * 999, "not a sound tar"),
        (whole.replace(b'"rootfs"', b'"ROOTFS"'), "does not match its digest"),
        (oci.tar(file("manifest.json", '[{"Config": "c"}]'), symlink("c", "/etc/passwd")), "lacks 'c'"),
        (oci.tar(file("manifest.json", '[{"Config": "a"}, {"Config": "b"}]')), "holds 2 images"),
    ]:
        with pytest.raises(BadImage, match=cause):
            await host.disk(archive)


async def test_the_cache_keeps_to_its_bound_but_drops_nothing_in_use(host):
    kept = await host.disk(image := oci.busybox())
    async with host.reopened(image_cache_mb=0), host.holding(image):
        await host.disk(oci.Image(()))
        await host.images._cache.settled()
        assert kept.id in host.storage.snapshots and len(host.storage.snapshots.starting_with("image-")) == 2
    assert not host.storage.snapshots.starting_with("image-")


@pytest.mark.slow
async def test_an_image_of_120_layers_and_many_files(host):
    many = layer(*(file(f"many/{n % 100}/{n}", str(n)) for n in range(20_000)), compression="zstd")
    image = oci.debian().adding(many, *(layer(file(f"steps/{n}"), whiteout(f"many/{n}")) for n in range(2, 120)))
    disk = await host.disk(image)
    assert len(disk.disk.layers) <= chains.MAX_DEPTH
    async with host.boot(disk) as guest:
        assert await sh(guest, "bash -c 'ls steps | wc -l; find many -type f | wc -l'") == "118 400"

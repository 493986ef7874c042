"""Images that are in overlaybd format already, as overlaybd's own program writes them where it is installed."""

import struct
import subprocess
from pathlib import Path

import lz4.block
import pytest

from hostagent.disks import lsmt
from hostagent.programs import find
from ramet.build_wire import BadImage
from ramet.config import Settings
from ramet.files import MIB
from tests import oci
from tests.imagehost import ImageHost, sh
from tests.installed import ON_HOST
from tests.unit.test_overlaybd_format import content, needs_programs, overlaybd

DISK = 32 * MIB
LABEL = "containerd.io/snapshot/overlaybd"


def image_of(*blobs):
    return oci.Image(tuple(oci.Layer(blob, "", {f"{LABEL}/blob-digest": oci.digest_of(blob)}) for blob in blobs))


def zfile(plain):
    """With only the fields that Ramet reads, for machines that have no overlaybd."""
    blocks = [lz4.block.compress(plain[at : at + 4096], store_size=False) for at in range(0, len(plain), 4096)]
    data = b"".join(blocks)
    header = struct.pack("<32sQQQQ8xIB", b"ZFile\0\1", 8, 512 + len(data), len(blocks), len(plain), 4096, 1)
    return header.ljust(512, b"\0") + data + struct.pack(f"<{len(blocks)}I", *map(len, blocks))


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A file system with busybox, and a layer that changes /note in it from "lower" to "upper"."""
    place = tmp_path_factory.mktemp("layers")
    (place / "root/bin").mkdir(parents=True)
    (place / "root/bin/sh").write_bytes(Path(oci.program("busybox", "busybox-static")).read_bytes())
    (place / "root/bin/sh").chmod(0o755)
    (place / "root/note").write_text("lower, in a note\n")
    mkfs = [find("mkfs.ext4"), "-q", "-b", "4096", "-O", "^has_journal", "-d", place / "root", place / "raw", "32M"]
    subprocess.run(mkfs, check=True, capture_output=True)
    lsmt.write_layer(place / "lower", lsmt.without_zeros(lsmt.read_raw(place / "raw")), DISK)
    at = (place / "raw").read_bytes().index(b"lower, in a note")
    lsmt.write_layer(place / "upper", [(at, b"upper, in a note\n".ljust(512, b"\0")), (DISK - MIB, 4096)], DISK)
    return place / "lower", place / "upper"


@pytest.fixture
async def host(tmp_path_factory):
    """It makes no device and no VM."""
    async with ImageHost.open(tmp_path_factory.mktemp("home"), boots=False, disks="overlaybd") as host:
        yield host


def committed(layer, place, options):
    (place / "sealed").write_bytes(layer.read_bytes())
    overlaybd("commit", "--commit_sealed", "-f", *options.split(), place / "sealed", place / "out")
    return (place / "out").read_bytes()


async def assert_same_blocks(host, image, layers):
    disk = await host.disk(image)
    files = [host.storage.layers.path(layer) for layer in disk.disk.layers]
    assert len(files) == 2 and content(files, DISK) == content(layers, DISK) != content(layers[:1], DISK)


async def test_each_layer_becomes_one_of_the_disk_with_no_vm(host, layers):
    lower, upper = (layer.read_bytes() for layer in layers)
    trace = oci.Layer(oci.tar(oci.file("trace")), "", {f"{LABEL}/acceleration-layer": "yes"})
    image = image_of(oci.tar(oci.file("overlaybd.commit", zfile(lower))), upper).adding(trace)
    await assert_same_blocks(host, image, layers)


@needs_programs
@pytest.mark.parametrize("options", ["-z -t", "-z --algorithm zstd --bs 64", "-t"])
async def test_what_overlaybd_commits_is_read_and_it_reads_what_we_keep(host, layers, tmp_path, options):
    image = image_of(*(committed(layer, tmp_path, options) for layer in layers))
    await assert_same_blocks(host, image, layers)
    for number, layer in enumerate((await host.disk(image)).disk.layers):
        (tmp_path / str(number)).write_bytes(committed(host.storage.layers.path(layer), tmp_path, ""))
    assert content([tmp_path / "0", tmp_path / "1"], DISK) == content(layers, DISK)


async def test_damage_never_reaches_the_daemon(host, layers):
    lower, upper = (layer.read_bytes() for layer in layers)
    before = await host.holdings()
    outside = upper[: -4096 - 512] + struct.pack("<QQ", 8 << 50, 1 << 40) + upper[-4096 - 496 :]
    endless = zfile(upper)[:48] + struct.pack("<Q", 1 << 60) + zfile(upper)[56:]
    for blob in (b"", upper[:-1], outside, endless, zfile(upper)[:600]):
        with pytest.raises(BadImage, match=r"Layer 2 of 2 .* not a sound overlaybd layer"):
            await host.disk(image_of(lower, blob))
    with pytest.raises(BadImage, match="does not hold ext4"):
        await host.disk(image_of(upper))
    assert await host.holdings() == before


async def test_a_qcow2_host_refuses_it_and_any_host_refuses_turbo_oci(host, tmp_path_factory):
    async with ImageHost.open(tmp_path_factory.mktemp("home"), boots=False, disks="qcow2") as other:
        with pytest.raises(BadImage, match="RAMET_DISKS=overlaybd"):
            await other.disk(image_of(b"layer"))
    with pytest.raises(BadImage, match="TurboOCI"):
        await host.disk(oci.Image((oci.Layer(b"", "", {f"{LABEL}/turbo-oci/target-digest": "sha256:"}),)))


@needs_programs
@pytest.mark.skipif(
    not ON_HOST or Settings().disks != "overlaybd",
    reason="makes block devices: it needs a host that is onboarded with overlaybd, see `make test-host`",
)
async def test_it_boots(layers, tmp_path, tmp_path_factory):
    image = image_of(*(committed(layer, tmp_path, "-z -t") for layer in layers))
    async with ImageHost.open(tmp_path_factory.mktemp("home")) as host, host.boot(await host.disk(image)) as guest:
        assert await sh(guest, "read line </note; echo $line") == "upper, in a note"

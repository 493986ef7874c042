"""What `make dist` writes, and how a host reads it."""

import platform
import re
import zipfile
from pathlib import Path

import pytest

from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines.qemu import QemuEngine
from hostagent.guest.kernel import BootFiles
from hostagent.templates import base, prebuilt
from images import dist, wheels
from images.kernel import build as kernel
from ramet.config import PREFIX, Settings
from ramet.errors import SetupError

FILES = {"kernel/vmlinuz": "packed", "kernel/vmlinux": "elf", "kernel/release": "6.12\n", "base.qcow2": "disk"}


def write_images(directory, files=FILES, **fields):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    digests = {name: prebuilt.sha256_of(directory / name) for name in files}
    fields = {"format_version": 1, "architecture": platform.machine(), "sha256": digests} | fields
    (directory / "image.json").write_text(prebuilt.Index(**fields).model_dump_json())
    return Settings(images=directory, cache=directory / "cache")


async def test_a_host_with_images_builds_nothing(tmp_path):
    settings = write_images(tmp_path)
    image = await base.ensure_built(settings, Qcow2Disks())
    assert (image.layer.read_text(), image.kernel) == ("disk", tmp_path / "kernel")
    assert not settings.cache.exists()


@pytest.mark.parametrize(("name", "matters"), [("kernel/vmlinux", 1), ("base.qcow2", 1), ("base.overlaybd", 0)])
def test_the_recipe_changes_with_the_files_that_the_host_uses(tmp_path, name, matters):
    before = base.recipe_digest(write_images(tmp_path), Qcow2Disks())
    assert (base.recipe_digest(write_images(tmp_path, FILES | {name: "new"}), Qcow2Disks()) != before) == matters


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "image.json").unlink(), "Cannot read .*image.json"),
        (lambda path: (path / "image.json").write_text("{"), "not an index"),
        (lambda path: (path / "image.json").write_text('{"format_version": 2}'), "format version 2"),
        (lambda path: write_images(path, architecture="s390x"), "is for s390x"),
        (lambda path: write_images(path, dict(list(FILES.items())[:3])), "made without base.qcow2"),
        (lambda path: (path / "base.qcow2").unlink(), "Cannot read .*base.qcow2"),
        (lambda path: (path / "kernel/vmlinux").write_text("el"), "vmlinux is not the file"),
        (lambda path: (path / "kernel/old.ko").touch(), "old.ko is not in image.json"),
    ],
)
async def test_images_that_are_not_whole_are_refused_by_name(tmp_path, damage, message):
    settings = write_images(tmp_path)
    damage(tmp_path)
    with pytest.raises(SetupError, match=message):
        await base.ensure_built(settings, Qcow2Disks())


def test_two_kernels_of_one_release_are_told_apart(tmp_path):
    releases = set()
    for change in ({}, {}, {"kernel/vmlinuz": "other"}, {"kernel/vmlinux": "other"}):
        write_images(tmp_path, FILES | change)
        releases.add(BootFiles.assemble(tmp_path / "kernel", tmp_path / "initramfs").kernel_release)
    assert len(releases) == 3


def test_each_architecture_has_its_own_template_in_the_cache(tmp_path):
    settings, disks = Settings(images=None, cache=tmp_path), Qcow2Disks()
    digest = base.recipe_digest(settings, disks)
    names = [base.cached(settings, disks, base.Target(arch)).directory.name for arch in ("x86_64", "aarch64")]
    assert names == [f"base-{digest}", f"base-aarch64-{digest}"]


def test_a_guest_of_another_architecture_boots_the_wheels_guestd(tmp_path):
    write_images(tmp_path)
    with zipfile.ZipFile(tmp_path / "ramet.whl", "w") as wheel:
        for arch in kernel.TARGETS:
            wheel.writestr(f"hostagent/_assets/guestd-{arch}", f"the daemon for {arch}")
    guestd = wheels.extract_guestd(tmp_path, "aarch64", tmp_path)
    boot_files = BootFiles.assemble(tmp_path / "kernel", tmp_path / "initramfs", guestd)
    assert b"the daemon for aarch64" in boot_files.initramfs.read_bytes()


async def test_an_aarch64_host_refuses_the_qemu_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(SetupError, match=r"only on x86_64.*RAMET_ENGINE=firecracker"):
        await QemuEngine.open("tcg", tmp_path)


def test_a_kernel_option_that_did_not_take_effect_is_named():
    wanted = kernel.parse_options("CONFIG_A=y\nCONFIG_B=y\nCONFIG_C=n\nCONFIG_D=n\nCONFIG_E=4\n")
    resolved = kernel.parse_options("CONFIG_A=y\n# CONFIG_B is not set\nCONFIG_D=y\nCONFIG_E=8\n")
    with pytest.raises(SetupError, match=r"effect: CONFIG_B=y, CONFIG_D=n, CONFIG_E=4\."):
        kernel.check_options(wanted, resolved)


def test_a_second_dist_replaces_what_changed_and_drops_what_is_gone(tmp_path):
    def publish(number, *names):
        output = dist.Output(tmp_path / "dist", tmp_path / "draft")
        for name in names:
            output.add(name, tmp_path / name)
        output.publish(tmp_path / f"old-{number}")

    for name in ("same", "changed", "gone"):
        (tmp_path / name).write_text(name)
    publish(1, "same", "changed", "gone")
    inode = (tmp_path / "dist/same").stat().st_ino
    (tmp_path / "changed").write_text("anew")
    publish(2, "same", "changed")
    expected = [f"{prebuilt.sha256_of(tmp_path / name)}  {name}" for name in ("changed", "same")]
    assert (tmp_path / "dist/SHA256SUMS").read_text().splitlines() == expected
    assert sorted(path.name for path in (tmp_path / "dist").iterdir()) == ["SHA256SUMS", "changed", "same"]
    assert ((tmp_path / "dist/changed").read_text(), (tmp_path / "dist/same").stat().st_ino) == ("anew", inode)


def test_a_host_gets_what_ramet_needs_at_run_time_and_no_tools():
    names = {pin.partition("==")[0] for pin in wheels.locked_dependencies("3.11", "x86_64")}
    assert {"uvicorn", "pydantic-core"} <= names
    assert not names & {"pytest", "ansible", "ziglang", "colorama"}


def test_every_setting_is_documented():
    page = "".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert {PREFIX + name.upper() for name in Settings.model_fields} <= set(re.findall(r"`(RAMET_\w+)`", page))

"""guestd as init, on root file systems that no distribution would ship."""

import stat

import pytest

from hostagent import parts
from hostagent.bare import BareHost
from hostagent.guest import startup
from hostagent.guest.kernel import BootFiles
from hostagent.programs import run
from hostagent.templates.base import RESOURCES, ensure_built
from ramet.config import Settings
from ramet.files import MIB
from tests.installed import ON_HOST


def odd(root):
    (root / "var/run").mkdir(parents=True)
    (root / "run").symlink_to("var/run")
    (root / "dev").symlink_to("/nowhere")
    (root / "proc").touch()


def with_files_in_run(root):
    (root / "run/lock").mkdir(parents=True)
    (root / "run/.on-disk").touch()


@pytest.mark.skipif(ON_HOST, reason="it boots on QEMU, which an onboarded host may lack")
@pytest.mark.parametrize(
    ("lay_out", "in_run"), [(odd, ["/run/lock"]), (with_files_in_run, ["/run/.on-disk", "/run/lock"])]
)
async def test_it_boots_and_fills_its_disk(base_image, tmp_path, lay_out, in_run):
    settings = Settings(engine="qemu", disks="qcow2")
    disks = parts.open_disks(settings, tmp_path / "disks")
    lay_out(tmp_path / "root")
    await run("mkfs.ext4", "-q", "-b", "4096", "-d", tmp_path / "root", tmp_path / "raw", "1G")
    await disks.import_raw(tmp_path / "raw", tmp_path / "layer")
    boot_files = BootFiles.assemble((await ensure_built(settings, disks)).kernel, tmp_path / "initramfs")
    host = BareHost(await parts.open_engine(settings, tmp_path / "engine", boot_files), disks, tmp_path)
    async with host.launch(RESOURCES, [tmp_path / "layer"], boot_files) as bare:
        await bare.vm.resume()
        await startup.after_boot(bare.vm, guest := bare.guest, "localhost")
        assert 0.95 < (await guest.metrics()).disk_total / (RESOURCES.disk_mb * MIB) <= 1
        assert [entry.path for entry in await guest.list_directory("root", "/run", 1)] == in_run
        assert (await guest.stat("root", "/tmp")).mode == stat.S_IFDIR | 0o1777
        assert stat.S_ISCHR((await guest.stat("root", "/dev/null")).mode)
        made = await guest.make_directory("1234:56", "made")
        assert (made.path.lstrip("/"), made.owner, made.group) == ("made", "1234", "56")

import errno
import os
from pathlib import Path

import pytest

from hostagent import programs
from hostagent.network import requirements
from hostagent.network.rootless import open_network
from hostagent.network.slirp import confinements
from ramet.errors import SetupError


async def test_none_gives_slots_without_a_tap():
    network = await open_network("none")
    assert (await network.acquire()).tap_fd is None


@pytest.mark.parametrize(
    ("installed", "package"),
    [([], "slirp4netns"), (["slirp4netns"], "util-linux"), (["slirp4netns", "nsenter"], "nftables")],
)
async def test_missing_program_is_named_with_its_package(installed, package, tmp_path, monkeypatch):
    for name in installed:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "SYSTEM_DIRECTORIES", ())
    assert f"apt install {package}" in (await open_network("auto")).description
    with pytest.raises(SetupError, match=f"apt install {package}"):
        await open_network("slirp4netns")


def test_program_is_found_in_a_system_directory_that_is_off_the_path(tmp_path, monkeypatch):
    (tmp_path / "nft").touch(0o755)
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(programs, "SYSTEM_DIRECTORIES", (str(tmp_path),))
    assert programs.find("nft", package="nftables") == str(tmp_path / "nft")


@pytest.mark.parametrize(
    ("setting", "value", "number", "cure"),
    [
        ("apparmor_restrict_unprivileged_userns", "1", errno.EPERM, "kernel.apparmor_restrict_unprivileged_userns=0`"),
        ("unprivileged_userns_clone", "0", errno.EPERM, "sysctl -w kernel.unprivileged_userns_clone=1"),
        ("apparmor_restrict_unprivileged_userns", "0", errno.EPERM, "seccomp=unconfined"),
        ("unprivileged_userns_clone", "1", errno.ENOSPC, "sysctl -w user.max_user_namespaces="),
    ],
)
def test_forbidden_namespaces_are_blamed_on_the_setting_that_forbids_them(setting, value, number, cure, tmp_path):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel" / setting).write_text(f"{value}\n")
    assert cure in str(requirements.namespaces_forbidden(OSError(number, os.strerror(number)), tmp_path))


@pytest.mark.parametrize(
    ("target", "sandboxed"), [("/run/systemd/resolve/stub-resolv.conf", True), ("/mnt/wsl/resolv.conf", False)]
)
def test_slirp4netns_is_sandboxed_only_if_it_can_then_read_resolv_conf(target, sandboxed, tmp_path):
    (tmp_path / "resolv.conf").symlink_to(Path(target))
    assert ("--enable-sandbox" in confinements(tmp_path / "resolv.conf")[0]) == sandboxed

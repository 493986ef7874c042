import errno
import os

import pytest

from hostagent import programs
from hostagent.network import requirements
from hostagent.network.choice import open_network
from ramet.config import Settings
from ramet.errors import SetupError


async def test_none_gives_slots_without_a_tap():
    network = await open_network(Settings(uplink="none"))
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
    assert f"apt install {package}" in (await open_network(Settings(uplink="auto"))).description
    with pytest.raises(SetupError, match=f"apt install {package}"):
        await open_network(Settings(uplink="slirp4netns"))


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
    ("setting", "value"),
    [
        ("address_pool", "10.213.0.1/16"),
        ("address_pool", "203.0.113.0/24"),
        ("address_pool", "10.0.0.0/31"),
        ("egress_allow", "mirror.example"),
        ("egress_allow", "127.0.0.1:8080"),
        ("egress_allow", "10.213.0.5"),
        ("egress_deny", "10.0.0.5:0"),
        ("egress_deny", "fd00::1"),
        ("dns_servers", "10.0.0.5:53"),
    ],
)
async def test_a_bad_setting_is_named_and_never_means_no_network(setting, value):
    with pytest.raises(SetupError, match=f"RAMET_{setting.upper()}"):
        await open_network(Settings(**{"uplink": "auto", setting: value}))

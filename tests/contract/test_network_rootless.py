"""What only the slirp4netns uplink promises: it needs no root, dies with its owner and says what a machine lacks."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hostagent.network import hub
from hostagent.network.base import (
    NoNetwork,
    Slot,
)
from hostagent.network.choice import open_network
from hostagent.network.pooled import POOL_SIZE
from ramet.errors import Busy, RametError, SetupError
from ramet.network_policy import NetworkPolicy
from tests import netlab
from tests.netguest import (
    OUTSIDE,
    REFUSED,
    Guest,
    connected_guest,
    helper,
    is_gone,
    resolve,
    settings,
    slirp,
    until,
)
from tests.netlab import HOST_ADDRESS, INTERNET_ADDRESS, PORT, in_lab, tool


def stand_in(directory, monkeypatch, name, script):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)


OWNER = """
import asyncio, os, socket, sys
from hostagent.network.choice import open_network
from ramet.config import Settings

async def main():
    network = await open_network(Settings(uplink="auto"))
    slot = await network.acquire()
    for fd in sys.argv[1:]:
        socket.send_fds(socket.socket(fileno=int(fd)), [b"tap"], [slot.tap_fd])
    print("result:", os.getuid(), network.description, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await network.close()

asyncio.run(main())
"""


@in_lab()
async def test_unprivileged_owner_gets_a_network_that_dies_with_it():
    ours, theirs = socket.socketpair()
    command = [tool("unshare"), "--map-user=1000", "--map-group=1000", sys.executable, "-c", OWNER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [theirs.fileno()]}
    with ours, theirs, subprocess.Popen([*command, str(theirs.fileno())], text=True, **pipes) as owner:
        assert owner.stdout.readline() == "result: 1000 slirp4netns\n"
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{owner.pid}/status").read_text()
        processes = (helper(owner.pid), slirp(owner.pid))
        assert {"--enable-sandbox", "--enable-seccomp"} <= set(processes[1].cmdline())
        assert all(os.getsid(process.pid) == process.pid for process in processes)
        (tap_fd,) = socket.recv_fds(ours, 3, 1)[1]
        with contextlib.closing(Guest(Slot(0, tap_fd))) as guest:
            assert (guest.ask(INTERNET_ADDRESS), guest.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
            assert guest.run(resolve, "udp") == INTERNET_ADDRESS
            owner.kill()
            owner.wait()
            await until(lambda: all(map(is_gone, processes)))
            # The slot loses its link only when the kernel has destroyed the hub.
            await until(lambda: guest.ask(INTERNET_ADDRESS, PORT, 0.2)[0] == "ENETUNREACH")


@in_lab()
async def test_network_recovers_from_the_death_of_either_helper(monkeypatch):
    async with connected_guest("slirp4netns") as (network, guest):
        builder, uplink = helper(), slirp()
        uplink.kill()
        await until(lambda: not uplink.is_running())
        await until(lambda: guest.ask(INTERNET_ADDRESS, PORT, 0.5) == OUTSIDE)
        assert guest.ask(HOST_ADDRESS) == REFUSED

        builder.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(Busy, match="did not answer"):
            patch.setattr(hub, "REPLY_TIMEOUT_S", 0.1)
            for _ in range(POOL_SIZE + 1):
                await network.acquire()
        while network.ready_slots:  # One that was on its way when the helper stopped.
            await network.acquire()
        waiting = asyncio.create_task(network.acquire())
        await asyncio.sleep(0)
        uplink = slirp()
        builder.kill()
        with pytest.raises(Busy, match="helper stopped"):
            await waiting
        await until(lambda: is_gone(uplink))
        assert "outside" not in guest.ask(INTERNET_ADDRESS, PORT, 0.2)

        with contextlib.closing(Guest(await network.acquire())) as newcomer:
            assert (newcomer.ask(INTERNET_ADDRESS), newcomer.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
        with pytest.raises(RametError, match="lost its network"):
            await network.enforce(guest.slot, NetworkPolicy(allow_internet_access=False))


@in_lab()
async def test_slirp4netns_runs_without_its_sandbox_where_that_fails(tmp_path, monkeypatch):
    script = f'case "$*" in *--enable-sandbox*) exit 1;; esac; exec {tool("slirp4netns")} "$@"'
    stand_in(tmp_path, monkeypatch, "slirp4netns", script)
    async with connected_guest("slirp4netns") as (_, guest):
        assert (guest.ask(INTERNET_ADDRESS), guest.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
        assert "--enable-seccomp" in slirp().cmdline()


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("user namespaces", "sysctl -w user.max_user_namespaces="),
        ("tun", "modprobe tun"),
        ("nf_tables", "modprobe -a nf_tables"),
        ("writable settings", "systempaths=unconfined"),
        ("working slirp4netns", "slirp4netns did not start (status 3: broken)"),
    ],
)
@in_lab()
async def test_auto_names_what_the_machine_lacks(lack, words, tmp_path, monkeypatch):
    match lack:
        case "user namespaces":
            Path("/proc/sys/user/max_user_namespaces").write_text("0")
        case "tun":
            subprocess.run([tool("mount"), "-t", "tmpfs", "none", "/dev/net"], check=True)
        case "nf_tables":
            stand_in(tmp_path, monkeypatch, "nft", "echo 'Protocol not supported' >&2; exit 3")
        case "writable settings":
            subprocess.run([tool("mount"), "--bind", "-o", "ro", "/proc/sys", "/proc/sys"], check=True)
        case "working slirp4netns":
            stand_in(tmp_path, monkeypatch, "slirp4netns", "echo broken >&2; exit 3")
    network = await open_network(settings("auto"))
    assert isinstance(network, NoNetwork)
    assert words in network.description
    assert psutil.Process().children() == []


@in_lab()
async def test_configured_uplink_does_not_fall_back():
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
    with pytest.raises(SetupError, match=r"Cannot give sandboxes a network: user\.max_user_namespaces=0"):
        await open_network(settings("slirp4netns"))


def test_another_user_gets_a_network_or_is_told_to_open_the_tun_device():
    if reason := netlab.why_unavailable():
        pytest.skip(reason)
    if os.geteuid() != 0:
        pytest.skip("only root can become another user, and the other tests already run without root")
    nobody = [tool("unshare"), "--net", "--setuid=65534", "--setgid=65534", "/usr/bin/python3", "-c"]
    env = {"PATH": "/usr/bin:/bin", "PYTHONPATH": os.pathsep.join(path for path in sys.path if "-packages" in path)}
    options = {"env": env, "cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "input": ""}
    if subprocess.run([*nobody, "import hostagent.network.choice"], **options).returncode != 0:
        pytest.skip("another user cannot import this checkout and its dependencies with /usr/bin/python3")
    done = subprocess.run([*nobody, OWNER], **options)
    if Path("/dev/net/tun").stat().st_mode & 0o006 == 0o006:
        assert "result: 65534 slirp4netns" in done.stdout
    else:
        assert "result: 65534 none (/dev/net/tun cannot be opened (Permission denied); run `sudo chmod" in done.stdout

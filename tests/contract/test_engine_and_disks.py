"""What every engine must do, with every disk back end that it takes."""

import os
import signal

import psutil
import pytest

from hostagent.bare import BareHost
from hostagent.disks.qcow2 import Qcow2Disks
from hostagent.engines import accelerator
from hostagent.engines.qemu import QemuEngine
from hostagent.guest import startup
from hostagent.guest.client import Command
from hostagent.guest.kernel import BootFiles
from hostagent.memory.clone import clone
from hostagent.memory.layer import apply_layer, write_layer
from hostagent.templates.base import RESOURCES
from ramet.config import Settings
from ramet.errors import RametError, SandboxGone
from ramet.ids import new_id


@pytest.fixture(params=["qemu-qcow2"])
async def host(base_image, tmp_path):
    choice = await accelerator.choose(Settings().accel, base_image.kernel / "vmlinuz")
    # Deeper than a socket's path may be, and with what QEMU's options treat as separators.
    directory = tmp_path / ("a, b=c" + "x" * 120)
    return BareHost(await QemuEngine.open(choice.accelerator, directory / "engine"), Qcow2Disks(), directory)


@pytest.fixture
async def booted(host, base_image):
    async with host.launch(
        RESOURCES, [base_image.layer], BootFiles.assemble(base_image.kernel, host.scratch / "i")
    ) as bare:
        await bare.vm.resume()
        await startup.after_boot(bare.vm, bare.guest, "localhost")
        yield bare


async def shell(guest, script):
    with guest.spawn(Command(["/bin/sh", "-ec", script], "root", {"PATH": "/usr/bin:/usr/sbin"}, cwd="/")) as stream:
        return b"".join([chunk async for chunk in stream.chunks()]).decode().split()


async def capture(host, bare, previous_memory):
    state, layer, memory, upper = (host.scratch / new_id() for _ in range(4))
    await bare.disk.stage(upper)
    await bare.vm.pause()
    pages = await bare.vm.save(state)
    await bare.disk.seal()
    await bare.vm.resume()
    write_layer(layer, pages.pieces(), previous_memory)
    clone(previous_memory, memory)
    apply_layer(layer, memory)
    return state, memory, upper


async def test_a_restore_has_the_memory_and_disk_of_its_capture_even_over_a_squashed_chain(host, booted, base_image):
    read = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /run/memory /disk; head -c 1M /zeroed | tr -d '\\0' | wc -c"
    layers, upper, memory, captures = [base_image.layer], booted.upper, booted.memory, []
    for word, source in [("one", "urandom"), ("two", "zero"), ("three", "zero")]:
        await shell(
            booted.guest,
            f"echo {word} | tee /run/memory > /disk; dd if=/dev/{source} of=/zeroed bs=1M count=1 conv=notrunc; sync",
        )
        layers = [*layers, upper]
        state, memory, upper = await capture(host, booted, memory)
        captures.append((layers, state, memory))
    sealed = [path.read_bytes() for path in layers[1:]]
    await shell(booted.guest, "echo later | tee /run/memory > /disk; sync")
    await host.disks.squash(layers, 1, host.scratch / "merged", RESOURCES.disk_mb)
    for word, (chain, state, memory) in [
        ("two", captures[1]),
        ("three", ([layers[0], host.scratch / "merged"], *captures[2][1:])),
    ]:
        async with host.launch(RESOURCES, chain, state, memory) as child:
            await child.vm.resume()
            await startup.after_restore(child.vm, child.guest, "child", was_frozen=False)
            assert await shell(child.guest, read) == [word, word, "0"]
    await booted.vm.stop()
    assert [path.read_bytes() for path in layers[1:]] == sealed


async def test_a_vm_runs_on_after_a_failed_save_and_through_a_dropped_link(host, booted):
    await booted.vm.pause()
    with pytest.raises(RametError):
        await booted.vm.save(host.scratch / "no such directory/state")
    await booted.vm.resume()
    received = bytearray()
    with booted.guest.spawn(Command(["/usr/bin/seq", "400000"], "root", {})) as stream:
        async for chunk in stream.chunks():
            received += chunk
            await booted.guest.link.connect(booted.vm.dial, maybe_torn=True)
    assert received.split() == [b"%d" % number for number in range(1, 400001)]


async def test_a_vm_that_died_says_so_and_stops_twice(booted):
    os.kill(booted.vm.pid, signal.SIGKILL)
    assert "signal 9" in await booted.vm.exited()
    for call in (booted.vm.pause, booted.vm.dial):
        with pytest.raises(SandboxGone, match="signal 9"):
            await call()
    await booted.vm.stop()
    await booted.vm.stop()
    assert not psutil.pid_exists(booted.vm.pid)


async def test_a_failed_launch_leaves_nothing(host, base_image):
    (host.scratch / "state").write_bytes(b"no state")
    children = psutil.Process().children()
    with pytest.raises(RametError):
        async with host.launch(RESOURCES, [base_image.layer], host.scratch / "state"):
            pass
    assert (psutil.Process().children(), list(host.scratch.glob("engine/*"))) == (children, [])


async def test_the_probe_tells_a_kernel_that_boots_from_one_that_does_not(base_image):
    assert await accelerator.probe("tcg", base_image.kernel / "vmlinuz") is None
    assert "did not boot" in await accelerator.probe("tcg", base_image.kernel / "absent")

"""What holds a guest in, and what it is given, on the production parts."""

import resource
import signal
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from hostagent.engines.firecracker.jail import Jail
from hostagent.engines.firecracker.requests import Request
from tests.host.helpers import LIFETIME, PATIENT, checksums, record_of, scribble, sh, vm_of
from tests.installed import system
from tests.server import eventually


def status_of(path):
    return dict(line.split(":\t", 1) for line in (path / "status").read_text().splitlines() if ":\t" in line)


def private_mb(proc):
    return int(status_of(proc)["RssAnon"].split()[0]) // 1024


def test_each_vm_is_in_a_jail_of_its_own(firecracker):
    sandboxes = [Sandbox.create(**LIFETIME) for _ in range(2)]
    vms = [vm_of(firecracker, sandbox) for sandbox in sandboxes]
    inherited = int(status_of(Path(f"/proc/{firecracker.process.pid}"))["Seccomp_filters"])  # From the agent's unit.
    for vm in vms:
        proc, uid = Path(f"/proc/{vm.pid}"), vm.uids().real
        assert (uid >= firecracker.configured.jail_first_uid, set(vm.uids()), set(vm.gids())) == (True, {uid}, {uid})
        assert (proc / "root").samefile(firecracker.jail_of(vm) / "root")
        inside = {path.name for path in (proc / "root").iterdir()}
        assert inside == {"api.sock", "vsock.sock", "disk", "dev", "run", "firecracker", "firecracker.pid"}
        threads = [status_of(task) for task in (proc / "task").iterdir()]
        assert {(int(thread["Seccomp_filters"]) - inherited, int(thread["CapEff"], 16)) for thread in threads} == {
            (1, 0)
        }
        cgroup = Path("/sys/fs/cgroup", (proc / "cgroup").read_text().strip().removeprefix("0::/"))
        limits = [(cgroup / name).read_text().strip() for name in ("memory.max", "cpu.max", "pids.max")]
        assert (cgroup.name, limits) == (f"vm-{uid}", [str((512 + 256) << 20), "200000 100000", "64"])
        assert vm.rlimit(resource.RLIMIT_FSIZE) == (512 << 20,) * 2
        eventually(lambda cgroup=cgroup: len((cgroup / "cgroup.procs").read_text().split()) > 1, "KVM's timer thread")
    for kind in ("net", "mnt"):
        assert len({Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in (1, *(vm.pid for vm in vms))}) == 3
    assert vms[0].uids() != vms[1].uids()
    mapped = [
        {line.split()[4] for line in Path(f"/proc/{vm.pid}/maps").read_text().splitlines() if "/memory" in line}
        for vm in vms
    ]
    assert (len(mapped[0]), mapped[0]) == (1, mapped[1]), "both must map the one memory file"


async def test_a_restored_vm_has_its_devices_and_this_hosts_limits(firecracker):
    sandbox, settings = Sandbox.create(**LIFETIME), firecracker.configured
    assert sh(
        sandbox, "cat /sys/class/misc/hw_random/rng_current; head -c 9 /dev/hwrng | wc -c", user="root"
    ).split() == [
        "virtio_rng.0",
        "9",
    ]
    vm = vm_of(firecracker, sandbox)
    jail = Jail(firecracker.jail_of(vm).parents[1], vm.uids().real, None)
    _, config = await jail._exchange(Request("GET", "/vm/config"))  # `call` is only for the process's owner.
    (drive,), (card,) = config["drives"], config["network-interfaces"]
    assert drive["rate_limiter"]["bandwidth"]["size"] == settings.disk_limit_mb_per_s << 20
    assert drive["rate_limiter"]["ops"]["size"] == settings.disk_limit_iops
    for side in ("rx", "tx"):
        assert card[f"{side}_rate_limiter"]["bandwidth"]["size"] == settings.network_limit_mb_per_s << 20


@pytest.mark.timeout(1800)
def test_memory_that_a_guest_frees_goes_back_to_the_host_and_captures_stay_whole(firecracker):
    sandbox = Sandbox.create(**LIFETIME)
    proc = Path(f"/proc/{vm_of(firecracker, sandbox).pid}")
    scribble(sandbox, "kept", "256K")
    before = private_mb(proc)
    sh(sandbox, "head -c 96M /dev/zero > /dev/shm/ballast")
    assert private_mb(proc) > before + 80
    sh(sandbox, "rm /dev/shm/ballast")
    eventually(lambda: private_mb(proc) < before + 40, "freed pages to be reported", 300)
    scribble(sandbox, "later")
    expected = checksums(sandbox)
    assert checksums(sandbox.fork(**LIFETIME)[0]) == expected


@pytest.mark.timeout(1800)
def test_a_guest_that_is_left_idle_gives_up_its_cache_and_keeps_its_files(firecracker):
    sandbox = Sandbox.create(**LIFETIME)
    proc = Path(f"/proc/{vm_of(firecracker, sandbox).pid}")
    before = private_mb(proc)
    sh(sandbox, "head -c 96M /dev/zero > cached; echo end >> cached; sync")
    assert private_mb(proc) > before + 80
    eventually(lambda: private_mb(proc) < before + 40, "the cache to be given up", 600)
    assert sh(sandbox, "tail -c 4 cached") == "end"


def test_only_the_host_can_reach_guestd(firecracker):
    script = """
import socket, struct, fcntl
own = struct.unpack("I", fcntl.ioctl(open("/dev/vsock"), 0x7B9, bytes(4)))[0]
link = socket.socket(socket.AF_VSOCK)
try:
    link.connect((own, 52))
    print(link.recv(1) or "refused")
except OSError:
    print("refused")
"""
    sandbox = Sandbox.create(**LIFETIME)
    assert sh(sandbox, f"python3 -c '{script}'", user="root") == "refused"


@pytest.mark.timeout(1800)
def test_a_snapshot_starts_with_its_disk_read_on_demand_from_the_store(firecracker):
    source = Sandbox.create(**LIFETIME)
    scribble(source, "early")
    expected = checksums(source)
    snapshot = source.create_snapshot(**PATIENT).snapshot_id
    sealed = firecracker.home / "host/layers" / record_of(firecracker, source)["disk_layers"][-1]["id"]
    source.kill(**PATIENT)
    firecracker.stop(signal.SIGTERM)
    sealed.unlink()
    firecracker.start()
    copy = Sandbox.create(snapshot, metadata={"ramet.boot": "disk"}, **LIFETIME)
    assert sh(copy, "sha256sum /var/tmp/early").split()[0] == expected["/var/tmp/early"]
    assert not sealed.exists()


@pytest.mark.timeout(1800)
def test_a_sandbox_that_passes_its_disk_quota_ends_alone(firecracker):
    bystander = Sandbox.create(**LIFETIME)
    system("systemctl", "set-environment", "RAMET_UPPER_QUOTA_MB=64")
    try:
        firecracker.stop()
        firecracker.start()
        writer = Sandbox.create(**LIFETIME)
        with pytest.raises(SandboxException, match=r"wrote over 64 MiB .*RAMET_UPPER_QUOTA_MB"):
            sh(writer, "while :; do dd if=/dev/zero of=again bs=1M count=16 conv=notrunc,fsync 2>&1; done")
        assert sh(bystander, "echo fine > note; sync; cat note") == "fine"
    finally:
        system("systemctl", "unset-environment", "RAMET_UPPER_QUOTA_MB")
        firecracker.stop()

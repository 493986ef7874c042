import json
import re
from contextlib import suppress
from pathlib import Path

import psutil

from hostagent.allowance import Allowance
from ramet.config import Settings
from tests.e2e.helpers import out
from tests.installed import ON_HOST, system

# Under nested emulation everything takes many times as long as the SDK would wait.
PATIENT = {"request_timeout": 900}
LIFETIME = {"timeout": 3600, **PATIENT}


def sh(sandbox, command, **options):
    return out(sandbox, command, timeout=0, **PATIENT, **options)


def short_of_memory():
    """What is available lies between the reserve and twice that: the host is short, and still takes sandboxes."""
    return {"memory_reserve_mb": int(Allowance.of_vms(Settings()).available_mb() * 0.62), "set_aside_after_idle_s": 1}


def record_of(agent, sandbox):
    (path,) = agent.home.glob(f"host/runs/*/{sandbox.sandbox_id}")
    return json.loads(path.read_text())["machine"]


def vm_of(agent, sandbox):
    return psutil.Process(record_of(agent, sandbox)["pid"])


def scribble(sandbox, name, size="2M"):
    """New random bytes in memory alone, and others on the disk."""
    sh(sandbox, f"head -c {size} /dev/urandom > /dev/shm/{name}; head -c {size} /dev/urandom > /var/tmp/{name}")


def checksums(sandbox):
    """The disk's files are read from the disk, and not from the guest's page cache."""
    command = "sync; echo 1 > /proc/sys/vm/drop_caches; sha256sum /dev/shm/* /var/tmp/*"
    return {path: digest for digest, path in map(str.split, sh(sandbox, command, user="root").splitlines())}


def _network_namespaces():
    """Those that a process is in, or holds open."""
    found = set()
    for link in [*Path("/proc").glob("[0-9]*/ns/net"), *Path("/proc").glob("[0-9]*/fd/*")]:
        with suppress(OSError):
            found.add(str(link.readlink()))
    return {name for name in found if name.startswith("net:")}


def holdings(agent):
    """How much the agent holds of each kind of thing. Pools refill with new ones, so only counts can be compared."""
    process = psutil.Process(agent.process.pid)
    counts = {
        "VM processes": len(agent.vms()),
        "descriptors": process.num_fds() - len(process.net_connections("tcp")),
        **{
            f"files in {part}": len(list(agent.home.glob(f"{part}/*")))
            for part in ("host/layers", "host/runs/*", "host/snapshots", "host/disks", "blobs/*")
        },
        "memory files": len([path for path in agent.home.glob("host/memory/*/*") if not path.suffix]),
        "VM directories": len([*agent.home.glob("host/engine/qemu/*"), *agent.home.glob("host/engine/jails/*/*")]),
    }
    if ON_HOST:
        counts |= {
            "namespaces": len(_network_namespaces()),
            "network devices": len(psutil.net_if_stats()),
            "block devices": len(list(Path("/sys/block").iterdir())),
            "TCMU devices": len(list(Path("/sys/kernel/config/target").glob("core/user_*/*/enable"))),
            "SCSI targets": len(list(Path("/sys/kernel/config/target").glob("loopback/naa.*"))),
            "cgroups": len(list(Path("/sys/fs/cgroup/ramet").glob("*/cgroup.procs"))),
            "mounts": len(Path(f"/proc/{process.pid}/mountinfo").read_text().splitlines()),
            "words of rules": len(re.findall(r"\S+", system("nft", "--stateless", "list", "ruleset"))),
        }
    return counts

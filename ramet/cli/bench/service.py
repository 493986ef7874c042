"""A Ramet of the benchmark's own, and what can be seen of it from outside."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hostagent import parts
from hostagent.network.choice import open_network
from hostagent.snapshots.manifest import Manifest
from hostagent.snapshots.repository import KIND
from hostagent.workers.crew import WORKER_MODULE
from ramet import home
from ramet.blobs.directory import DirectoryStore
from ramet.blobs.format import unpack
from ramet.cli.bench import footprint
from ramet.cli.bench.baseline import boot_files_of
from ramet.cli.bench.footprint import Footprint
from ramet.cli.bench.phases import Phases
from ramet.config import PREFIX, Settings
from ramet.errors import RametError
from ramet.files import MIB
from ramet.progress import step
from ramet.sharing_wire import BASE_PREFIX

QUIET_WINDOW_S = 0.6  # Longer than the delays before the pools are refilled.
QUIET_TIMEOUT_S = 120
QUIET_CORES = 0.1
CALIBRATION_WINDOWS = 8
_OWN_SETTINGS = (
    *("home", "bind", "port", "agent_port", "layers_port", "address_pool", "warm_pool"),
    *("uplink", "monitor_bind", "collection_interval_s", "trace_s", "layer_cache_mb", "memory_cache_mb"),
)
_UNSET_SETTINGS = (
    *("domain", "tls_cert_file", "tls_key_file", "monitor_port", "layers_monitor_port"),
    # With these it would join the configured cluster, or write to that one's database and store.
    *("join_url", "join_token_file", "spot_notices", "database_url", "api_key_file", "admin_key_file"),
    *("s3_url", "s3_endpoint", "shared_dir"),
)


def _cores_in_use() -> float:
    """By the benchmark, its baseline and its Ramet, over one window."""

    def cpu_s() -> float:
        fields = (stat.rpartition(")")[2].split() for stat in footprint.read_all([os.getpid()], "stat"))
        return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")

    before = cpu_s()
    time.sleep(QUIET_WINDOW_S)
    return abs(cpu_s() - before) / QUIET_WINDOW_S


def _cpu_s(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) gives on Linux.


def _status_mb(pid: int, field: str) -> float:
    return footprint.sum_mb(Path(f"/proc/{pid}/status").read_text(), field)


def _workers_of(agent: int) -> list[int]:
    children = map(int, Path(f"/proc/{agent}/task/{agent}/children").read_text().split())
    return [pid for pid in children if any(WORKER_MODULE in line for line in footprint.read_all([pid], "cmdline"))]


class Service:
    def __init__(self, directory: Path, agent: int, others: list[int], monitor_ports: list[int]) -> None:
        """With `ramet up`, the agent's process is the control plane's too."""
        self.home, self._roots, self._monitor_ports = directory, [agent, *others], monitor_ports
        self._agent, self.workers = agent, _workers_of(agent)
        self.is_apart = len(monitor_ports) > 1
        """Whether the control plane has a process of its own."""
        self._pids = [*self._roots, *self.workers]
        # On a slow host the reconciler's polling alone is more than QUIET_CORES.
        self._idle_cores = min(_cores_in_use() for _ in range(CALIBRATION_WINDOWS))

    def footprint(self) -> Footprint:
        """Of the services, their VMs and their helpers together."""
        return footprint.measure(self._roots, self.home)

    def phases(self) -> Phases:
        return Phases(self._monitor_ports)

    def cpu_s(self) -> float:
        return sum(map(_cpu_s, self._pids))

    def agent_cpu_s(self) -> float:
        """Its workers' too."""
        return sum(map(_cpu_s, (self._agent, *self.workers)))

    def undivided_cpu_s(self) -> float:
        """That of the agent's own process, which no worker can take over."""
        return _cpu_s(self._agent)

    def agent_mb(self) -> float:
        return sum(_status_mb(pid, "RssAnon") for pid in (self._agent, *self.workers))

    def peak_mb(self) -> float:
        return sum(_status_mb(pid, "VmHWM") for pid in self._pids)

    def reset_peak_mb(self) -> float:
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        return self.peak_mb()

    def local_mb(self) -> float:
        """Blocks that reflinks share are counted for each."""
        return sum(status.st_blocks for _, status in footprint.files_under(self.home / "host")) * 512 / MIB

    def stored_mb(self) -> float:
        return sum(status.st_size for _, status in footprint.files_under(self.home / "blobs")) / MIB

    def stored(self) -> dict[str, Manifest]:
        store = DirectoryStore(self.home / "blobs")
        return {name: Manifest.decode(name, unpack(store, f"{KIND}/{name}")) for name in store.names(KIND)}

    def booted_base(self) -> Manifest:
        """The snapshot that a create restores."""
        stored = self.stored().values()
        (base,) = (each for each in stored if each.memory is None and each.id.startswith(BASE_PREFIX))
        return next(each for each in stored if each.parent == base.id and each.resources == base.resources)

    def next_stored(self, known: Collection[str]) -> Manifest:
        """Waits for one more snapshot to be in the store, and for its memory file."""
        deadline = time.monotonic() + 10 * QUIET_TIMEOUT_S
        while time.monotonic() < deadline:
            for name, manifest in self.stored().items():
                top = manifest.memory.layers[-1].id if manifest.memory and name not in known else None
                if top and any(self.home.glob(f"host/memory/*/{top}")):
                    self.settle()
                    return manifest
            time.sleep(QUIET_WINDOW_S)
        raise RametError("The benchmark's Ramet did not finish storing a snapshot.")

    def settle(self, idle_vms: int = 0) -> None:
        """Wait for background work to end, so that no sample pays for the one before it."""
        deadline = time.monotonic() + QUIET_TIMEOUT_S
        while time.monotonic() < deadline:
            cores = _cores_in_use()
            self._idle_cores = min(self._idle_cores, cores)
            if cores < 1.5 * self._idle_cores + QUIET_CORES + 0.02 * idle_vms:
                return


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def own_settings(settings: Settings, directory: Path, address_pool: str) -> Settings:
    """Those of the configured Ramet, but for what would collide with it."""
    ports = {"port": 0, "agent_port": free_port(), "layers_port": free_port()}
    own = {"home": directory, "bind": "127.0.0.1", "address_pool": address_pool}
    watched = {"monitor_bind": "127.0.0.1", "monitor_port": free_port()}
    return settings.model_copy(update=own | ports | dict.fromkeys(_UNSET_SETTINGS) | watched)


def runs_as_two_services(settings: Settings) -> bool:
    return settings.engine == "firecracker" or settings.agent_token_file is not None


@contextmanager
def _running(command: str, settings: Settings) -> Iterator[int]:
    """Yields the process's id once it says that it is ready, in the way it would tell systemd."""
    own = {f"{PREFIX}{name.upper()}": str(getattr(settings, name)) for name in _OWN_SETTINGS}
    own |= {f"{PREFIX}{name.upper()}": str(getattr(settings, name) or "") for name in _UNSET_SETTINGS}
    own[f"{PREFIX}AGENT_TOKEN_FILE"] = str(settings.home.parent / "agent-token")
    log, address = settings.home.parent / f"{command}.log", f"ramet-bench-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, log.open("w") as output:
        notices.bind(f"\0{address}")
        notices.settimeout(0.5)
        environment = os.environ | own | {"NOTIFY_SOCKET": f"@{address}"}
        arguments = [sys.executable, "-m", "ramet", command]
        server = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            while server.poll() is None:
                with suppress(TimeoutError):
                    notices.recv(64)
                    break
            else:
                raise RametError(f"The benchmark's `ramet {command}` did not start:\n{log.read_text()}")
            yield server.pid
        finally:
            server.terminate()
            server.wait()


async def _reclaim(settings: Settings) -> None:
    """A host agent leaves its sandboxes and its firewall rules for a next one, and here none will come."""
    root = settings.home / "host"
    if not any(root.glob("kernel-*")):
        return  # It never came as far as that.
    boot_files = boot_files_of(settings.home, settings.home.parent)
    await (await parts.open_engine(settings, root / "engine", boot_files)).reclaim()
    disks = parts.open_disks(settings, root / "disks")
    await disks.reclaim()
    await disks.close()
    network = await open_network(settings)
    await network.reclaim()
    await network.close()


def _remove_leftovers(settings: Settings) -> None:
    with step("Removing what the benchmark's host agent left"):
        asyncio.run(_reclaim(settings))


@contextmanager
def serving(settings: Settings) -> Iterator[Service]:
    """Points the SDK of this process at it."""
    with ExitStack() as undo:
        with step("Starting the benchmark's own Ramet"):
            front, pids = settings, list[int]()
            if settings.disks == "overlaybd":
                pids.append(undo.enter_context(_running("layers", settings)))
            if runs_as_two_services(settings):
                (settings.home.parent / "agent-token").write_text(secrets.token_hex(32))
                front = settings.model_copy(
                    update={"home": settings.home.parent / "controlplane", "monitor_port": free_port()}
                )
                undo.callback(_remove_leftovers, settings)
                agent = undo.enter_context(_running("hostagent", settings))
                pids.append(undo.enter_context(_running("controlplane", front)))
            else:
                agent = undo.enter_context(_running("up", settings))
            os.environ.update(home.client_environment(front))
            deadline = time.monotonic() + 10 * QUIET_TIMEOUT_S
            # With a shared store, the host's own base template is never uploaded.
            while not settings.shares_store and any(settings.home.glob("host/snapshots/*")):
                if time.monotonic() > deadline:
                    raise RametError("The benchmark's Ramet did not finish storing the base template.")
                time.sleep(QUIET_WINDOW_S)
            service = Service(settings.home, agent, pids, [*filter(None, {settings.monitor_port, front.monitor_port})])
        yield service

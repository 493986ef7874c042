"""A template's start and ready commands."""

import asyncio
import re

from hostagent.guest.client import Guest
from hostagent.guest.shells import NoShell
from hostagent.guest.streams import GuestError, GuestFault
from hostagent.sandbox import Sandbox
from hostagent.snapshots.manifest import Startup, Workload
from hostagent.templates.shell import Log, Output, abridged, describe, read_bytes, spawn
from ramet.blame import Blame
from ramet.errors import RametError

# What E2B allows a start command that has no ready command.
DEFAULT_WAIT_S = 20
# Within the minute for which the SDKs wait for an answer.
REBOOT_PATIENCE_S = 40
FIRST_RETRY_S, LAST_RETRY_S = 0.2, 2.0

# The SDK's stock checks, by the program that each needs.
_PORT_CHECK = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')
_STOCK_CHECK = re.compile(r"(curl) -s -o /dev/null |(pgrep) ")
_LISTENING = {"tcp": b"0A", "tcp6": b"0A", "udp": b"07", "udp6": b"07"}


class StartFailed(RametError):
    status = 400
    code = "start_command_failed"
    blame = Blame.WORKLOAD


class NeverReady(StartFailed):
    code = "template_never_ready"


def _context(startup: Startup) -> Workload:
    return Workload(envs=startup.envs, user=startup.user, workdir=startup.workdir)


async def _listens(guest: Guest, port: int) -> bool:
    """What `wait_for_port` asks of ss, which E2B installs and few images have."""
    for table, state in _LISTENING.items():
        rows = (line.split() for line in (await read_bytes(guest, f"/proc/net/{table}") or b"").splitlines())
        if any(row[3:4] == [state] and row[1].endswith(b":%04X" % port) for row in rows):
            return True
    return False


class _Launch:
    def __init__(self, guest: Guest, startup: Startup, log: Log | None) -> None:
        self._guest, self._startup = guest, startup
        self.start_output, self.ready_output = Output(log), Output()

    async def start(self, began: asyncio.Event) -> None:
        """Returns if the command ends well, as one that starts a daemon does."""
        line = self._startup.start_command
        with await spawn(self._guest, line, _context(self._startup)) as stream:
            began.set()
            end = await self.start_output.follow(stream)
        if end.code != 0:
            raise StartFailed(
                f"The start command '{abridged(line)}' failed: {describe(end)}.{self.start_output.ending}"
            )

    async def _is_ready(self) -> bool:
        line = self._startup.ready_command
        if not line:
            await asyncio.sleep(DEFAULT_WAIT_S)
            return True
        if port := _PORT_CHECK.fullmatch(line):
            return await _listens(self._guest, int(port[1]))
        output = Output()
        with await spawn(self._guest, line, _context(self._startup)) as stream:
            end = await output.follow(stream)
        self.ready_output = output
        stock = _STOCK_CHECK.match(line)
        if (
            end.code
            and stock
            and re.search(rf"{(program := stock[1] or stock[2])}: (command )?not found", output.ending)
        ):
            raise NeverReady(
                f"The ready command '{abridged(line)}' needs {program}, which the template lacks. "
                "Install it in a step, or use wait_for_port or wait_for_file, which need nothing."
            )
        return end.code == 0

    async def wait(self, began: asyncio.Event) -> None:
        await began.wait()
        pause_s = FIRST_RETRY_S
        while not await self._is_ready():
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.5, LAST_RETRY_S)

    async def run(self) -> None:
        began = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as tasks:
                starting = tasks.create_task(self.start(began)) if self._startup.start_command else None
                if starting is None:
                    began.set()
                await tasks.create_task(self.wait(began))
                if starting:
                    starting.cancel()  # That ends our listening. The process goes on.
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def launch_until_ready(sandbox: Sandbox, timeout_s: float, limit: str, log: Log | None = None) -> None:
    """`limit` says where the timeout comes from."""
    startup = sandbox.workload.startup
    if startup is None:
        return
    attempt = _Launch(sandbox.guest, startup, log)
    try:
        async with asyncio.timeout(timeout_s):
            await attempt.run()
    except GuestFault:
        raise
    except GuestError as error:
        raise StartFailed(f"Cannot run the template's start or ready command: {error}.") from None
    except TimeoutError:
        started = attempt.start_output.ending
        raise NeverReady(
            f"The ready command '{abridged(startup.ready_command)}' did not succeed in {timeout_s:g} s, which is "
            f"{limit}.{attempt.ready_output.ending}" + (started and f"\nThe start command had not failed.{started}")
        ) from None


async def start_workload(sandbox: Sandbox) -> None:
    """For the disk of a sandbox, which must come up whatever that has done to its template's commands."""
    try:
        await launch_until_ready(sandbox, REBOOT_PATIENCE_S, "as long as a boot from the disk waits")
    except (StartFailed, NoShell, GuestFault) as error:
        sandbox.log.add("warn", str(error))

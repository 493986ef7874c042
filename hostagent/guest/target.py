"""What serving a request needs of its sandbox, whether the agent serves it or a worker."""

from typing import Protocol

from hostagent.audit.trail import Trail
from hostagent.guest.client import Guest
from hostagent.history import Log
from hostagent.snapshots.manifest import Workload
from ramet.errors import SandboxGone


class Target(Protocol):
    gone: SandboxGone | None

    @property
    def guest(self) -> Guest: ...

    @property
    def workload(self) -> Workload: ...

    @property
    def log(self) -> Log: ...

    @property
    def trail(self) -> Trail: ...

    def check_running(self) -> None: ...

    def tell_of_rewind(self) -> None: ...

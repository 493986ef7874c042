"""The interface to a database, and SQLite behind it."""

import asyncio
import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import OperationalError

from controlplane.db.revisions import migrate
from ramet.errors import DiskFull, RametError

P = ParamSpec("P")
T = TypeVar("T")

SECOND = 1_000_000
UNIX_EPOCH = datetime.fromtimestamp(0, UTC)
BALLAST_BYTES = 8 << 20


class DatabaseUnavailable(RametError):
    """The transaction changed nothing, unless this is a CommitUnknown."""

    status = 503
    code = "database_unavailable"


class CommitUnknown(DatabaseUnavailable):
    """The transaction was committed whole or not at all, and only reading can tell which."""

    code = "commit_unknown"


def now() -> int:
    return time.time_ns() // 1000


def deadline(seconds: int | None) -> int | None:
    """That long from now. None is never."""
    return None if seconds is None else now() + seconds * SECOND


def moment(microseconds: int) -> datetime:
    return UNIX_EPOCH + timedelta(microseconds=microseconds)


def microseconds_of(when: datetime) -> int:
    return (when - UNIX_EPOCH) // timedelta(microseconds=1)


def _for_the_caller(work: Callable[[Connection], T]) -> Callable[[Connection], T]:
    """The audit trail is written on the database's threads, and needs to know which request that is for."""
    context = copy_context()
    return lambda db: context.copy().run(work, db)  # A copy, as an attempt that was given up may still be running.


class Database(ABC):
    """Any call may raise DatabaseUnavailable, and none waits without end for a server."""

    @property
    def answers(self) -> bool:
        """False from when a call finds the database gone until it is back. It asks nothing, and so never waits."""
        return True

    async def migrate(self) -> None:
        """Bring the tables up to date. Any number of control planes may do so at once."""
        await self.run(migrate)

    async def read(self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work`, which must not write, on all that is committed by now. It never holds up or undoes a writer."""
        return await self.run(work, *args, **kwargs)

    async def glance(self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `read`, and cheaper, but each statement may see later commits than the one before it."""
        return await self.read(work, *args, **kwargs)

    async def run(self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` in a transaction that survives a power cut once this returns."""
        return await self.transact(_for_the_caller(lambda db: work(db, *args, **kwargs)), synced=True)

    async def run_unsynced(
        self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For what a power cut would undo anyway, or clean-up would redo. It survives a crash of this process."""
        return await self.transact(_for_the_caller(lambda db: work(db, *args, **kwargs)), synced=False)

    @abstractmethod
    async def transact(self, work: Callable[[Connection], T], *, synced: bool) -> T:
        """Call `work` off the event loop in one serializable transaction. A synced one also syncs all before it.

        An exception rolls it back. `work` may be called again, so it must do nothing but use the connection, and
        must let the connection's errors through. It is never called again after a commit that may have happened.
        """

    @abstractmethod
    async def close(self) -> None: ...


class SqliteDatabase(Database):
    """One connection on one thread, which makes transactions serial."""

    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
        self._connection: Connection | None = None
        # Given up when the disk is full, so that the deletions that would make room can still be recorded.
        self._ballast = path.with_suffix(".ballast")
        with suppress(OSError), self._ballast.open("ab") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, BALLAST_BYTES)

        @event.listens_for(self._engine, "connect")
        def configure(connection: sqlite3.Connection, _: Any) -> None:
            connection.isolation_level = None  # Left to itself, sqlite3 begins no transaction for reads or for DDL.
            # A build's row holds a registry's password until the build ends.
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON")

    def _transact(self, work: Callable[[Connection], T], synced: bool) -> T:
        try:
            self._connection = self._connection or self._engine.connect()
            with self._connection.begin():
                begin = f"PRAGMA synchronous={'FULL' if synced else 'NORMAL'}; BEGIN"
                cast(sqlite3.Connection, self._connection.connection.driver_connection).executescript(begin)
                return work(self._connection)
        except OperationalError as error:
            if getattr(error.orig, "sqlite_errorname", "") not in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
                raise
            if not self._ballast.exists():
                raise DiskFull("The database's disk is full. Free some space on it.") from None
        self._ballast.unlink()
        return self._transact(work, synced)

    async def transact(self, work: Callable[[Connection], T], *, synced: bool) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work, synced)

    async def close(self) -> None:
        def disconnect() -> None:
            if self._connection:
                self._connection.close()
            self._engine.dispose()

        await asyncio.get_running_loop().run_in_executor(self._thread, disconnect)
        self._thread.shutdown()

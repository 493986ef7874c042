"""What PostgreSQL alone has to cope with: other control planes, and a server that goes away."""

import asyncio
import secrets
import socket
import threading
from contextlib import AsyncExitStack, suppress

import pytest
from sqlalchemy import insert, select, text
from sqlalchemy.exc import DBAPIError

from controlplane.audit import reading
from controlplane.db import events, schema
from controlplane.db.database import CommitUnknown, DatabaseUnavailable
from controlplane.db.opening import check_postgres, open_database
from ramet.config import Settings
from ramet.errors import OverLimit, SetupError


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(url, timeout_s=120, **settings):
            chosen = Settings(database_url=url, database_timeout_s=timeout_s, **settings)
            return await stack.enter_async_context(open_database(chosen))

        yield connect


def add_team(db, name):
    db.execute(insert(schema.teams).values(id=name))


def teams(db):
    return set(db.scalars(select(schema.teams.c.id))) - {"system", "default"}


async def once_it_answers(database):
    async with asyncio.timeout(60):
        while not database.answers:
            await asyncio.sleep(0.05)


class Relay:
    """Passes connections on to the server. Once armed, it cuts one after it has passed on a COMMIT."""

    def __init__(self, port):
        self._listener, self._port, self.armed = socket.create_server(("127.0.0.1", 0)), port, False
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if self.armed and b"COMMIT\0" in data:
                    self.armed = False
                    source.shutdown(socket.SHUT_RDWR)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)


async def test_control_planes_may_start_together(postgres, connect):
    url = postgres.new_database()
    databases = await asyncio.gather(*(connect(url) for _ in range(4)))
    await databases[0].run(add_team, "one")
    assert [await database.read(teams) for database in databases] == [{"one"}] * 4


async def test_a_restart_and_a_crash_only_delay_and_lose_nothing(postgres, connect):
    database = await connect(postgres.new_database())
    await asyncio.gather(*(database.read(teams) for _ in range(8)))  # Fills the pool.
    for end in (postgres.stop, postgres.kill):
        await database.run_unsynced(add_team, f"before {end.__name__}")
        end()
        try:
            waiting = asyncio.create_task(database.run(add_team, f"during {end.__name__}"))
            async with asyncio.timeout(60):
                while database.answers:
                    await asyncio.sleep(0.01)
        finally:
            await asyncio.to_thread(postgres.start)
        await waiting
    assert await database.read(teams) == {"before stop", "during stop", "before kill", "during kill"}
    await asyncio.to_thread(postgres.restart)  # The pool does not know, and no transaction stands before the SELECT.
    assert len(await database.glance(teams)) == 4


async def test_nothing_hangs_on_a_silent_server_and_what_was_refused_never_happens(postgres, connect):
    database = await connect(postgres.new_database(), database_pool_size=2)
    database._timeout_s = 1
    with postgres.frozen():
        for _ in range(2):
            calls = (database.run(add_team, f"refused {number}") for number in range(5))
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {(type(error), error.status, error.blame) for error in errors} == {
                (DatabaseUnavailable, 503, "platform")
            }
            assert not database.answers
    database._timeout_s = 120
    await once_it_answers(database)
    await database.run(add_team, "later")
    assert await database.read(teams) == {"later"}


async def test_a_commit_whose_answer_is_lost_is_not_repeated(postgres, connect):
    relay, url, calls = Relay(postgres.port), postgres.new_database(), []
    database = await connect(url.replace(f":{postgres.port}/", f":{relay.port}/"))

    def work(db):
        calls.append(secrets.token_hex())
        add_team(db, calls[-1])

    relay.armed = True
    with pytest.raises(CommitUnknown):
        await database.run(work)
    async with asyncio.timeout(60):
        while not await database.read(teams):
            await asyncio.sleep(0.01)
    relay.armed = True
    assert await database.read(teams) == set(calls) and len(calls) == 1 and not relay.armed
    relay.close()


async def test_a_connection_lost_before_the_commit_is_replaced(postgres, connect):
    database, calls = await connect(postgres.new_database()), []

    def work(db):
        calls.append(secrets.token_hex())
        add_team(db, calls[-1])
        if len(calls) == 1:
            db.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    await database.run(work)
    assert await database.read(teams) == {calls[1]}


async def test_a_control_plane_that_freezes_in_a_transaction_gives_up_its_locks(postgres, connect):
    url, holding, released = postgres.new_database(), threading.Event(), threading.Event()
    other = await connect(url)
    frozen = await connect(url, timeout_s=3)

    def stall(db):
        add_team(db, "contested")
        holding.set()
        released.wait(120)
        raise RuntimeError("it woke too late")

    stalled = asyncio.create_task(frozen.run(stall))
    await asyncio.to_thread(holding.wait, 60)
    stalled.cancel()
    frozen._pool._attempts.copy().pop().give_up = lambda: None  # A frozen process would not close its connection.
    try:
        await other.run(add_team, "contested")
    finally:
        released.set()
    assert await other.read(teams) == {"contested"}


async def test_errors_of_the_server_are_never_taken_for_success(postgres, connect):
    database = await connect(postgres.new_database())

    def ignore_an_error(db):
        add_team(db, "lost")
        with suppress(DBAPIError):
            add_team(db, "default")

    with pytest.raises(AssertionError, match="ignored"):
        await database.run(ignore_an_error)
    with pytest.raises(OverLimit, match="too long"):
        await database.run(add_team, secrets.token_hex(4000))
    with pytest.raises(DBAPIError, match="read-only"):
        await database.read(add_team, "written")
    assert await database.read(teams) == set()


async def test_the_password_may_be_in_a_file_and_no_error_shows_it(postgres, tmp_path):
    async def check(url, **settings):
        return await check_postgres(Settings(database_url=url, **{"database_timeout_s": 120} | settings))

    plain, wrong = postgres.url(password=False), secrets.token_hex()
    assert (await check(plain, database_password_file=postgres.password_file))[0].isdigit()
    with pytest.raises(SetupError, match=r"PASSWORD_FILE.*No such file"):
        await check(plain, database_password_file=tmp_path / "absent")
    with pytest.raises(SetupError, match="encoding is LATIN1"):
        await check(postgres.new_database("ENCODING 'LATIN1'"))
    for url in (f"mysql://a:{wrong}@127.0.0.1/b", f"postgresql://a:{wrong}%@127.0.0.1/b", f"{plain}?x={wrong}"):
        with pytest.raises(SetupError, match="must look like") as raised:
            await check(url)
        assert wrong not in str(raised.value)
    with pytest.raises(SetupError, match="password authentication failed") as raised:
        await check(postgres.url().replace(postgres.password, wrong), database_timeout_s=2)
    assert wrong not in str(raised.value)


async def test_a_follower_of_the_audit_trail_misses_no_event_that_commits_late(postgres, connect):
    database = await connect(postgres.new_database())
    has_its_id, may_commit = threading.Event(), threading.Event()

    def slow(db):
        events.add_of_run(db, "default", "slow", "run_opened")
        has_its_id.set()
        may_commit.wait(60)

    writing = asyncio.create_task(database.run(slow))
    await asyncio.to_thread(has_its_id.wait, 60)
    await database.run(events.add_of_run, "default", "quick", "run_opened")
    reader = asyncio.create_task(reading.forward(database, "default", events.Filter(), 0, 10))
    await asyncio.wait([reader], timeout=0.5)
    may_commit.set()
    await writing
    assert [each.run for each in (await reader).events] == ["slow", "quick"]

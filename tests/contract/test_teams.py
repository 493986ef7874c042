"""Keys and quotas, on each database."""

import asyncio

import pytest
from sqlalchemy import insert

from controlplane import auth
from controlplane.auth import Keys, check_admin, install_first_key
from controlplane.db import catalogue, keys, quotas, sandboxes, schema, teams
from controlplane.db.database import SECOND, now
from controlplane.db.quotas import QuotaExceeded
from controlplane.db.sandbox_row import SandboxRow
from controlplane.states import State
from ramet.blame import End
from ramet.config import Settings
from ramet.errors import Conflict, NotFound, SetupError, Unauthenticated
from ramet.ids import new_api_key, new_id
from ramet.team_wire import NewTeam, Quotas, Usage
from ramet.wire import Resources

SIZE = Resources(cpu_count=2, memory_mb=512, disk_mb=1024)


async def works(cache, key):
    try:
        return bool(await cache.team_of(key))
    except Unauthenticated:
        return False


async def working(database, *candidates):
    return [key for key in candidates if await works(Keys(database, 0), key)]


async def test_a_files_key_replaces_the_last_on_one_host_and_nothing_in_a_cluster(database, tmp_path):
    alone, replica = Settings(home=tmp_path), Settings(home=tmp_path, join_token_file=tmp_path / "token")
    old, first, second, third = (new_api_key() for _ in range(4))
    before_ids = insert(schema.api_keys).values(hash=keys.hash_of(old), team_id="default")
    await database.run(lambda db: db.execute(before_ids))
    await install_first_key(database, alone, old)
    assert len(await database.read(keys.of_team, "default")) == 1
    issued = (await database.run(keys.issue, "default", "the operator's")).key
    await install_first_key(database, alone, first)
    assert await working(database, old, first, issued) == [first, issued]

    await asyncio.gather(*(install_first_key(database, replica, key) for key in (second, third, third, third)))
    assert await working(database, first, second, third, issued) == [first, second, third, issued]

    for key in await database.read(keys.of_team, "default"):
        await database.run(keys.revoke, "default", key.id)
    for settings, key in ((replica, second), (alone, first), (alone, third)):
        await install_first_key(database, settings, key)
    assert await working(database, first, second, third, issued) == []


async def test_a_key_ends_with_its_overlap_and_a_revoked_one_with_the_cache(database, monkeypatch):
    clock = {"s": 0}
    monkeypatch.setattr(auth, "now", lambda: now() + clock["s"] * SECOND)
    monkeypatch.setattr(auth, "monotonic", lambda: clock["s"])
    first, cache = await database.run(teams.add, NewTeam(id="red")), Keys(database, 10)
    with pytest.raises(NotFound):
        await database.run(keys.revoke, "default", first.id)
    second = await database.run(keys.rotate, "red", first.id, 1000)
    await database.run(keys.rotate, "red", first.id, 5000)  # This must not give the first key longer.
    clock["s"] = 800
    assert await cache.team_of(first.key) == await cache.team_of(second.key) == "red"
    clock["s"] = 1001
    assert not await works(cache, first.key) and await works(cache, second.key)

    await database.run(keys.revoke, "red", second.id)
    clock["s"] += 9
    assert await works(cache, second.key)
    clock["s"] += 1
    assert not await works(cache, second.key)
    with pytest.raises(Conflict):
        await database.run(keys.rotate, "red", second.id, 1000)


def start(db, team_id, count=1):
    quotas.check(db, team_id, starting=[SIZE] * count)
    unset = dict.fromkeys(("template_name", "parent_id", "snapshot_id", "next_snapshot_id", "end_reason"))
    same = {"host_id": "h", "epoch": 1, "template_id": "t", "access_token": "", "started_at": 0, "ends_at": 0}
    same |= unset | SIZE.model_dump()
    rows = [SandboxRow(id=new_id(), team_id=team_id, state=State.STARTING, metadata={}, **same) for _ in range(count)]
    sandboxes.add(db, rows)
    return rows[0]


def store(db, team_id):
    quotas.check(db, team_id, storing=1)
    catalogue.add_snapshot(db, snapshot_id := new_id(), team_id, "h", SIZE, has_memory=True)
    return catalogue.tag(db, team_id, None, snapshot_id, None)


async def test_racing_requests_fill_each_quota_exactly(database):
    limits = {"max_sandboxes": 5, "max_memory_mb": 5 * 512 + 511, "max_cpu_count": 11, "max_snapshots": 5}
    calls = {}
    for name, most in limits.items():
        await database.run(teams.add, NewTeam(id=(team := name.replace("_", "-")), quotas=Quotas(**{name: most})))
        calls[team] = [database.run(store if name == "max_snapshots" else start, team) for _ in range(12)]
    for results in await asyncio.gather(*(asyncio.gather(*each, return_exceptions=True) for each in calls.values())):
        assert [type(each) for each in results if isinstance(each, Exception)] == [QuotaExceeded] * 7
    await database.run(start, "default", 20)
    assert await database.read(quotas.usage, "max-cpu-count") == Usage(
        sandboxes=5, memory_mb=2560, cpu_count=10, snapshots=0
    )


async def test_a_pause_trades_one_quota_for_the_other_but_a_move_keeps_its_place(database):
    await database.run(teams.add, NewTeam(id="red", quotas=Quotas(max_sandboxes=1, max_snapshots=1)))
    with pytest.raises(QuotaExceeded, match="quota is 1 running sandboxes, and this would make 2"):
        await database.run(start, "red", 2)
    row = await database.run(start, "red")
    for state in (State.RUNNING, State.PAUSING, State.PAUSED):
        row = await database.run(sandboxes.move, row, state, end_code=End.MOVING)
        with pytest.raises(QuotaExceeded):
            await database.run(start, "red")
    await database.run(sandboxes.change, row, end_code=End.PAUSED)
    await database.run(start, "red")
    with pytest.raises(QuotaExceeded, match="snapshots and paused"):
        await database.run(store, "red")
    await database.run(teams.set_quotas, "red", Quotas(max_snapshots=None))
    await database.run(store, "red")
    assert (await database.read(teams.get, "red")).quotas == Quotas(max_sandboxes=1)


def test_the_admin_key_is_whatever_its_file_holds_now(tmp_path):
    path, first, second = tmp_path / "key", "a" * 32, "b" * 32
    with pytest.raises(Unauthenticated):
        check_admin(Settings(home=tmp_path), first)
    settings = Settings(home=tmp_path, admin_key_file=path)
    path.write_text(f"{second}\n{first}\n")
    check_admin(settings, first)
    path.write_text(second)
    check_admin(settings, second)
    for wrong in (first, None, "", "\xe9" * 32):
        with pytest.raises(Unauthenticated):
            check_admin(settings, wrong)
    path.write_text("short")
    with pytest.raises(SetupError):
        check_admin(settings, "short")

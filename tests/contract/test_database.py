"""What every database must do."""

import asyncio
import secrets
import shutil

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import func, insert, select, text, update
from sqlalchemy.exc import IntegrityError

from controlplane.db import revisions, schema, templates
from controlplane.db.pages import Paging, fetch_page
from ramet.errors import SetupError


def count_teams(db):
    return db.scalar(select(func.count()).select_from(schema.teams))


async def test_the_migrations_make_todays_schema_and_can_run_again(database):
    await database.migrate()
    assert await database.run(lambda db: compare_metadata(MigrationContext.configure(db), schema.metadata)) == []
    ownerless = {name for name, table in schema.metadata.tables.items() if "team_id" not in table.c}
    assert ownerless == {"teams", "hosts", "replicas", "cluster_values", "leases", "journals"}


async def test_a_database_from_a_later_release_is_refused(database):
    await database.run(lambda db: db.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(SetupError, match="newer Ramet"):
        await database.migrate()


def later_release(directory, *compatible):
    """This release's migrations, and after them one for each of `compatible`, which adds a column."""
    shutil.copytree(revisions.MIGRATIONS, directory)
    previous = ScriptDirectory(directory).get_current_head()
    for number, says in enumerate(compatible, 9001):
        (directory / "versions" / f"v{number}.py").write_text(
            "from alembic import op\nfrom sqlalchemy import Column, Text\n"
            f"revision, down_revision = '{number}', '{previous}'\n{'compatible = True' if says else ''}\n"
            f"def upgrade():\n    op.add_column('teams', Column('new_{number}', Text))\n"
        )
        previous = number
    return directory


@pytest.mark.parametrize("compatible", [(True,), (True, True), (False,), (False, True), (True, False)])
async def test_a_release_runs_on_later_tables_only_if_every_migration_since_says_so(database, tmp_path, compatible):
    later = later_release(tmp_path / "later", *compatible)
    await database.read(count_teams)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(revisions, "MIGRATIONS", later)
        await database.migrate()
    if all(compatible):
        await database.migrate()
        await database.run(lambda db: db.execute(insert(schema.teams).values(id="new")))
        assert "new" in [row.id for row in await database.read(lambda db: db.execute(select(schema.teams)).all())]
        assert await database.read(revisions.usable_revision) == str(9000 + len(compatible))
    else:
        for attempt in (database.migrate, lambda: database.read(revisions.usable_revision)):
            with pytest.raises(SetupError, match=r"revision 900.*cannot run on them.*restore a backup"):
                await attempt()


async def test_a_failed_transaction_changes_nothing_and_its_error_quotes_no_value(database):
    secret = secrets.token_hex()

    def work(db):
        db.execute(insert(schema.teams).values(id="new"))
        db.execute(insert(schema.api_keys).values(hash="x", team_id=secret))

    before = await database.read(count_teams)
    for synced in (True, False):
        with pytest.raises(IntegrityError) as raised:
            await database.transact(work, synced=synced)
        assert secret not in f"{raised.value} {raised.value.orig}"
    with pytest.raises(IntegrityError):
        await database.run(lambda db: db.execute(insert(schema.teams).values(id="default")))
    assert await database.read(count_teams) == before


async def test_transactions_are_serializable(database):
    def add_next(db):
        db.execute(insert(schema.teams).values(id=secrets.token_hex(), max_sandboxes=count_teams(db)))

    def count_up(db):
        query = select(func.coalesce(schema.teams.c.max_snapshots, 0)).where(schema.teams.c.id == "default")
        db.execute(
            update(schema.teams).where(schema.teams.c.id == "default").values(max_snapshots=db.scalar(query) + 1)
        )

    before = await database.read(count_teams)
    await asyncio.gather(*(database.run(work) for _ in range(30) for work in (add_next, count_up)))
    rows = await database.read(lambda db: db.execute(select(schema.teams)).all())
    assert sorted(row.max_sandboxes for row in rows if row.max_sandboxes) == list(range(before, before + 30))
    assert [row.max_snapshots for row in rows if row.id == "default"] == [30]

    made = await asyncio.gather(*(database.run(templates.ensure, "default", "one-name") for _ in range(20)))
    assert len({row.id for row in made}) == 1


async def test_pages_hold_every_row_once_whatever_the_collation_and_the_size_of_times(database):
    table, names = schema.templates, ["a-b", "a-c", "ab", "ab-", "a1", "a-1", "b", "-b"]
    rows = [{"id": f"{name}{at}", "team_id": "default", "created_at": at} for name in names for at in (0, 7, 1 << 52)]
    await database.run(lambda db: db.execute(insert(table), rows))
    for newest_first in (True, False):
        seen, token = [], None
        while token or not seen:
            paging = Paging(2, token, newest_first)
            page = await database.read(fetch_page, select(table), table.c.created_at, table.c.id, paging)
            seen, token = seen + list(page.items), page.next_token
        assert sorted(row.id for row in seen) == sorted(row["id"] for row in rows)
        assert [row.created_at for row in seen] == sorted((row["created_at"] for row in rows), reverse=newest_first)


async def test_a_nul_fails_neither_a_write_nor_a_look_up(database):
    hosts, facts = schema.hosts, {"a\0": "\0\N{SEEDLING}"}
    await database.run(lambda db: db.execute(insert(hosts).values(id="h", state="s", state_reason="a\0b", facts=facts)))
    row = await database.read(lambda db: db.execute(select(hosts)).one())
    assert row.facts == facts and row.state_reason in ("a\0b", "a\ufffdb")
    for condition in (hosts.c.id == "h\0", hosts.c.id.in_(["h\0", "\0"])):
        assert await database.read(lambda db, query: db.scalar(query), select(hosts.c.id).where(condition)) is None

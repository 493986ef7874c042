import pytest

from hostagent.audit.journal import Journal
from ramet.audit_wire import JournalPage
from ramet.errors import CorruptData


def add(journal, *numbers):
    for number in numbers:
        journal.add("box", (number, "command", 1.5, {"stdout": "x" * 100}))


def read(journal, position=0):
    found = []
    while True:
        page = JournalPage.model_validate_json(journal.read(position))
        found, position = found + page.happenings, page.position
        if not page.has_more:
            return found, position


def test_each_entry_is_read_once_across_restarts_and_a_torn_line(tmp_path):
    add(journal := Journal(tmp_path, 1 << 20), 1, 2)
    _, position = read(journal)
    add(journal, 3)
    [segment] = tmp_path.iterdir()
    with segment.open("ab") as torn:
        torn.write(b'{"at":4,"kind":"comm')
    add(journal := Journal(tmp_path, 1 << 20), 5)
    found, position = read(journal, position)
    assert ([each.at for each in found], position) == ([3, 5], journal.end)
    assert (read(journal, position), segment.exists()) == (([], position), False)


def test_a_full_journal_says_how_many_it_lost_and_goes_on(tmp_path):
    add(journal := Journal(tmp_path, 4000), *range(100))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 4300
    found, position = read(journal)
    add(journal, 100)
    *kept, lost, last = found + read(journal, position)[0]
    assert [each.at for each in kept] == list(range(len(kept)))
    assert (lost.kind, lost.detail, last.at) == ("events_lost", {"count": 100 - len(kept)}, 100)


def test_a_new_home_is_read_from_its_start_and_a_newer_format_is_refused(tmp_path):
    add(journal := Journal(tmp_path, 1 << 20), 1)
    assert [len(read(journal, position)[0]) for position in (5, journal.end + 10**15)] == [1, 1]
    [segment] = tmp_path.iterdir()
    segment.write_bytes(segment.read_bytes().replace(b'journal":1', b'journal":2'))
    with pytest.raises(CorruptData, match="newer Ramet"):
        journal.read(0)

"""Keeps the audit trail filled and trimmed."""

from contextlib import suppress
from weakref import WeakKeyDictionary

from controlplane.audit.journals import Journals
from controlplane.audit.retention import DAY_S, forget_the_old
from controlplane.db.database import DatabaseUnavailable
from controlplane.plane import Plane

TRIM_INTERVAL_S = 60
_journals = WeakKeyDictionary[Plane, Journals]()


def journals_of(plane: Plane) -> Journals:
    if plane not in _journals:
        _journals[plane] = Journals(plane)
    return _journals[plane]


def install(plane: Plane) -> None:
    days = plane.settings.audit_retention_days

    async def trim() -> None:
        if plane.leads:
            with suppress(DatabaseUnavailable):
                await forget_the_old(plane.database, days)

    plane.fleet.on_report.append(journals_of(plane).note)
    plane.background.repeat("trimming the audit trail", min(TRIM_INTERVAL_S, max(1, days * DAY_S)), trim)

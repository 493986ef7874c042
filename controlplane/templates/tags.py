"""Moving and removing tags, and what there is to tell of a template."""

from dataclasses import dataclass

from sqlalchemy import Connection

from controlplane.db import builds, catalogue, templates
from controlplane.db.builds import BuildRow
from controlplane.db.catalogue import Tagged
from controlplane.db.pages import Page, Paging
from controlplane.db.templates import TemplateRow
from controlplane.names import DEFAULT_TAG, Reference, tags_of
from ramet.errors import NotFound

RECENT_BUILDS = 100


@dataclass(frozen=True)
class Described:
    template: TemplateRow
    current: Tagged | None
    """Its default tag, else its newest."""
    current_build: BuildRow | None
    last_build: BuildRow | None


def _describe(db: Connection, template: TemplateRow) -> Described:
    last = next(iter(builds.newest(db, template.id, 1)), None)
    current = catalogue.get(db, template.id, DEFAULT_TAG) or next(iter(catalogue.tags(db, template.id, 1)), None)
    if current is None or current.build_id is None:
        return Described(template, current, None, last)
    return Described(
        template, current, last if last and last.id == current.build_id else builds.get(db, current.build_id), last
    )


def describe(db: Connection, team_id: str, text: str) -> Described:
    """Its last build here is the last that was meant for the default tag, if one was."""
    found = _describe(db, templates.find(db, team_id, text)[0])
    for row in builds.newest(db, found.template.id, RECENT_BUILDS):
        if DEFAULT_TAG in row.tags:
            return Described(found.template, found.current, found.current_build, row)
    return found


def described_page(db: Connection, team_id: str, paging: Paging) -> Page[Described]:
    found = templates.page(db, team_id, paging)
    return Page([_describe(db, template) for template in found.items], found.next_token)


def usable(db: Connection, team_id: str, text: str) -> Tagged:
    """As `resolve`, but a name with no tag is content with any."""
    reference = Reference.parse(text)
    template = templates.visible(db, team_id, reference) if reference and not reference.tag else None
    found = catalogue.tags(db, template.id, 1) if template else []
    return found[0] if found else catalogue.resolve(db, team_id, text)


def listed(db: Connection, team_id: str, text: str) -> list[Tagged]:
    return catalogue.tags(db, templates.find(db, team_id, text)[0].id)


def builds_page(
    db: Connection, team_id: str, text: str, statuses: list[str], labels: list[str], paging: Paging
) -> Page[tuple[BuildRow, list[str]]]:
    """Each with the tags that point at it now."""
    found = builds.page(db, templates.find(db, team_id, text)[0].id, statuses, labels, paging)
    rows = [(row, sorted(each.tag for each in catalogue.of_build(db, row.id))) for row in found.items]
    return Page(rows, found.next_token)


def assign(db: Connection, team_id: str, target: str, texts: list[str]) -> tuple[Tagged, list[str], list[str]]:
    """Returns the target, the tags, and the snapshots that those pointed at before."""
    found = catalogue.resolve(db, team_id, target)
    template, _ = templates.find(db, team_id, found.template_id)
    templates.check_is_own(template, team_id)
    labels, replaced = tags_of(texts, template.name or template.id), []
    for label in labels:
        replaced += catalogue.point(
            db, template, label, found.snapshot_id, sandbox_id=found.sandbox_id, build_id=found.build_id
        )
    return found, labels, replaced


def remove(db: Connection, team_id: str, text: str, texts: list[str]) -> list[str]:
    """Repeatable. Returns the snapshots that the tags pointed at."""
    template, label = templates.find(db, team_id, text)
    templates.check_is_own(template, team_id)
    if label and not catalogue.get(db, template.id, label):
        raise NotFound(f"There is no template or snapshot {text[:200]!r}.")
    removed = catalogue.remove_tags(db, template.id, tags_of(texts, template.name or template.id))
    if not template.build_count and not catalogue.tags(db, template.id, 1):
        templates.remove(db, template)
    return removed

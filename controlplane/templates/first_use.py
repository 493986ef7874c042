"""Which names that are no template's are images to pull, and how a create hears of that build."""

from sqlalchemy import Connection

from controlplane.db import builds, catalogue, templates
from controlplane.db.builds import LIVE, BuildRow
from controlplane.db.schema import SYSTEM_TEAM
from controlplane.names import DEFAULT_TAG, Reference, as_image
from controlplane.templates import imports
from ramet import interpreter
from ramet.blame import Blame
from ramet.build_wire import ARCHIVE_SCHEME, BuildFailure
from ramet.config import Settings
from ramet.errors import Busy, NotFound, RametError
from ramet.image_names import ImageName, names_a_registry
from ramet.import_wire import Entry, Import


class StillBuilding(Busy):
    code = "template_building"
    # With the wait before it, this ends past the SDK's default timeout. So an SDK shows the message, unless it was
    # given the time to try again.
    retry_after_s = 10


class _Unbuildable(RametError):
    status = 400


class _NotBuiltNow(RametError):
    status = 503


def error_of(image: str, failure: BuildFailure) -> RametError:
    kind = _Unbuildable if failure.blame == Blame.WORKLOAD else _NotBuiltNow
    error = kind(f"No template could be built from the image {image}. {failure.message}")
    error.code, error.blame = failure.error_code, failure.blame
    return error


def _is_plainly_an_image(db: Connection, settings: Settings, team_id: str, text: str, image: ImageName) -> bool:
    """`python:3.12` has the form of a template's name and tag, and a slip in one of those must not reach Docker Hub."""
    if names_a_registry(text) or image.digest:
        return True
    path, _, tag = text.partition(":")
    namespace, _, name = path.rpartition("/")
    if tag in ("", DEFAULT_TAG) or namespace in (team_id, SYSTEM_TEAM) or text.startswith(ARCHIVE_SCHEME):
        return False
    if not namespace and not {name, "*"} & set(settings.short_image_names):
        return False
    return not templates.visible(db, team_id, Reference(None, name, None)) and not templates.had_name(db, team_id, name)


def _hint(db: Connection, team_id: str, text: str) -> str:
    reference = Reference.parse(text)
    if reference and (template := templates.visible(db, team_id, reference)):
        if tags := [each.tag for each in catalogue.tags(db, template.id, 10)]:
            return f"The newest tags of {reference.name} are: {', '.join(tags)}."
        return f"No build of {reference.name} is ready. Template.list_builds shows what became of them."
    if reference and reference.name in interpreter.NAMES:
        return "Build it with `ramet templates build-interpreter`."
    listing, image = "`ramet templates list` shows the templates.", ImageName.parse(text)
    if image is None or (reference and (reference.team in (team_id, SYSTEM_TEAM) or reference.tag == DEFAULT_TAG)):
        return listing
    return f"{listing} If you mean an image, name it in full: {image}"


def build_for(db: Connection, settings: Settings, team_id: str, text: str) -> BuildRow | None:
    """The build to wait for, which this begins if nobody else has. None if the image has its template by now."""
    image = as_image(text)
    if image and catalogue.of_image(db, team_id, image):
        return None
    if image and (importing := builds.importing(db, team_id, image)):
        return builds.change(db, importing.id, lane=LIVE) if importing.lane != LIVE else importing
    if not image or not _is_plainly_an_image(db, settings, team_id, text, image):
        raise NotFound(f"There is no template or snapshot {text[:200]!r}. {_hint(db, team_id, text)}")
    # Asked for by digest, it must not become what its tag stands for.
    wanted = Import(entries=[Entry(image=image.by_digest or str(image))], live=True, refresh=True)
    return imports.enqueue(db, settings, team_id, wanted, wanted.entries[0])[1]

"""Request bodies of the routes for templates."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from controlplane.api.requests import Body, CpuCount, MemoryMb, Text
from controlplane.db.builds import Recipe
from controlplane.templates import ecr
from controlplane.templates.building import Size
from ramet import build_wire
from ramet.build_wire import Login, UploadKey
from ramet.config import Settings

MAX_TAGS = 1000


class NewBuild(Body):
    name: Text | None = None
    alias: Text | None = None
    tags: list[Text] = Field(default_factory=list, max_length=MAX_TAGS)
    team_id: Text | None = Field(default=None, alias="teamID", description="Ignored: the key says whose it is.")
    cpu_count: CpuCount | None = None
    max_cpu_count: CpuCount | None = None
    memory_mb: MemoryMb | None = Field(default=None, alias="memoryMB")
    max_memory_mb: MemoryMb | None = Field(default=None, alias="maxMemoryMB")
    min_free_disk_mb: int | None = Field(default=None, ge=0)

    @property
    def size(self) -> Size:
        return Size(self.cpu_count, self.memory_mb, self.max_cpu_count, self.max_memory_mb, self.min_free_disk_mb)


class Step(Body):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[Text] = Field(default_factory=list)
    force: bool = False
    files_hash: UploadKey | None = None
    # The SDKs act on these three themselves, and send them all the same.
    force_upload: bool = False
    resolve_symlinks: bool = False
    gzip: bool = True


class BasicLogin(Body):
    type: Literal["registry"]
    username: Text
    password: Text = Field(repr=False)

    async def log_in(self, settings: Settings, registry: str) -> Login:
        return Login(username=self.username, password=self.password)


class GcpLogin(Body):
    type: Literal["gcp"]
    service_account_json: Text = Field(repr=False)

    async def log_in(self, settings: Settings, registry: str) -> Login:
        return Login(username="_json_key", password=self.service_account_json)


class AwsLogin(Body):
    type: Literal["aws"]
    aws_access_key_id: str = Field(pattern=r"^[A-Za-z0-9_]{1,128}$")
    aws_secret_access_key: Text = Field(repr=False)
    aws_region: str = Field(pattern=r"^[a-z]{2,8}(-[a-z]{1,16}){1,2}-[0-9]{1,2}$")

    async def log_in(self, settings: Settings, registry: str) -> Login:
        key = (self.aws_access_key_id, self.aws_secret_access_key)
        return await ecr.log_in(settings.ecr_endpoint, registry, self.aws_region, *key)


class StartBuild(Body):
    from_image: Text = ""
    from_template: Text = ""
    from_image_registry: Annotated[BasicLogin | GcpLogin | AwsLogin, Field(discriminator="type")] | None = None
    force: bool = False
    steps: list[Step] = Field(default_factory=list)
    start_cmd: Text = ""
    ready_cmd: Text = ""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.from_image) == bool(self.from_template):
            raise ValueError("give either fromImage or fromTemplate")
        return self

    @property
    def recipe(self) -> Recipe:
        steps = (
            build_wire.Step(type=step.type, args=tuple(step.args), force=step.force, files_hash=step.files_hash)
            for step in self.steps
        )
        return Recipe(
            image=self.from_image or None,
            steps=tuple(steps),
            start_command=self.start_cmd,
            ready_command=self.ready_cmd,
            force=self.force,
        )


class AssignTags(Body):
    target: Text
    tags: list[Text] = Field(min_length=1, max_length=MAX_TAGS)


class RemoveTags(Body):
    name: Text
    tags: list[Text] = Field(min_length=1, max_length=MAX_TAGS)


class Update(Body):
    not_built: ClassVar = {"public": ("templates that other teams can use", (False,))}

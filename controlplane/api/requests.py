"""Request bodies. An option that is unknown or not built is refused by name, unless it asks for what happens anyway."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from ramet.errors import InvalidRequest
from ramet.network_policy import MAX_ENTRIES, NetworkPolicy
from ramet.wire import Envs

DEFAULT_TIMEOUT_S = 300
MAX_FORK_COUNT = 20
BOOT_KEY = "ramet.boot"

Timeout = Annotated[int, Field(ge=0, le=100 * 365 * 24 * 3600)]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]


class Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    not_built: ClassVar[dict[str, tuple[str, tuple[object, ...]]]] = {}
    """For each option: what it is, and its values that change nothing."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_built(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for option, (feature, harmless) in cls.not_built.items():
            if data.get(option) is not None and data[option] not in harmless:
                raise ValueError(f"Ramet does not support {feature} ({option})")
        return {name: value for name, value in data.items() if name not in cls.not_built and value is not None}


class _Egress(Body):
    not_built = {
        "rules": ("changing requests on their way out", ({},)),
        "egressProxy": ("egress proxies", ()),
        "dnsServers": ("a sandbox's own DNS servers", ()),
    }

    allow_out: list[Text] = Field(default_factory=list, max_length=MAX_ENTRIES)
    deny_out: list[Text] = Field(default_factory=list, max_length=MAX_ENTRIES)

    def policy(self, allow_internet_access: bool | None) -> NetworkPolicy:
        try:
            return NetworkPolicy(
                allow_internet_access=allow_internet_access,
                allow_out=tuple(self.allow_out),
                deny_out=tuple(self.deny_out),
            )
        except ValidationError as invalid:
            raise InvalidRequest(f"network: {invalid.errors()[0]['ctx']['error']}.") from None


class Network(_Egress):
    not_built = _Egress.not_built | {
        "allowPublicTraffic": ("traffic tokens", (True,)),
        "exposeLocalhostPorts": ("ports", (True,)),
        "maskRequestHost": ("ports", ()),
        "httpsPorts": ("ports", ([],)),
    }


class UpdateNetwork(_Egress):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")


class Create(Body):
    not_built = {
        "autoPause": ("pausing on timeout", (False,)),
        "autoPauseMemory": ("filesystem-only pauses", (True,)),
        "autoResume": ("resuming on traffic", ({"enabled": False},)),
        "pausedRetentionSeconds": ("paused retention", ()),
        "mcp": ("the MCP gateway", ()),
        "iam": ("IAM tokens", ({},)),
        "volumeMounts": ("volumes", ([],)),
        "secure": ("sandboxes without an access token", (True,)),
    }

    template_id: Text = Field(default="base", alias="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT_S
    metadata: dict[Text, Text] = Field(default_factory=dict, max_length=1000)
    env_vars: Envs = Field(default_factory=dict)
    cpu_count: int | None = Field(default=None, ge=1, le=32)
    memory_mb: int | None = Field(default=None, ge=128, le=1 << 20, multiple_of=2, alias="memoryMB")
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
    network: Network = Field(default_factory=Network)

    @model_validator(mode="after")
    def _check_boot(self) -> Self:
        if self.metadata.get(BOOT_KEY, "disk") != "disk":
            raise ValueError(f'the metadata {BOOT_KEY} can only be "disk"')
        return self


class Connect(Body):
    not_built = dict.fromkeys(("cpuCount", "memoryMB"), ("resizing on resume", ()))

    timeout: Timeout = DEFAULT_TIMEOUT_S
    memory: bool = True


class SetTimeout(Body):
    timeout: Timeout


class Pause(Body):
    not_built = {"memory": ("filesystem-only pauses", (True,))}

    require_healthy_guest: bool = False


class Fork(Body):
    # E2B's default is 15 s, though its older SDKs always send 300. Children that vanish so soon help nobody.
    timeout: Timeout = DEFAULT_TIMEOUT_S
    count: int = Field(default=1, ge=1, le=MAX_FORK_COUNT)


class Snapshot(Body):
    not_built = {"memory": ("filesystem-only snapshots", (True,))}

    name: Text | None = None

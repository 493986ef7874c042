"""Request bodies. An option that is unknown or not built is refused by name, unless it asks for what happens anyway."""

import hashlib
import json
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from controlplane.creation import NewSandbox
from controlplane.options import Options
from ramet.errors import InvalidRequest
from ramet.network_policy import MAX_ENTRIES, NetworkPolicy
from ramet.rollout_wire import NAME_PATTERN, NAME_RULE, RUN_KEY
from ramet.traffic_wire import PROTOCOL_PORT
from ramet.wire import Envs

DEFAULT_TIMEOUT_S = 300
# The SDKs have no argument for these, so they come as metadata.
BOOT_KEY = "ramet.boot"
DISK_KEY = "ramet.disk_mb"
CHECKPOINT_KEY = "ramet.checkpoint_s"
MAX_CHECKPOINT_S = 24 * 3600

Timeout = Annotated[int, Field(ge=0, le=100 * 365 * 24 * 3600)]
Retention = Annotated[int, Field(ge=1, le=100 * 365 * 24 * 3600)]
CpuCount = Annotated[int, Field(ge=1)]
MemoryMb = Annotated[int, Field(ge=128, le=1 << 20, multiple_of=2)]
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
        "rules": ("header injection", ({},)),
        "egressProxy": ("egress proxies", ()),
    }

    allow_out: list[Text] = Field(default_factory=list, max_length=MAX_ENTRIES)
    deny_out: list[Text] = Field(default_factory=list, max_length=MAX_ENTRIES)
    dns_servers: list[Text] | None = Field(default=None, max_length=10)

    def policy(self, allow_internet_access: bool | None) -> NetworkPolicy:
        try:
            return NetworkPolicy(
                allow_internet_access=allow_internet_access,
                allow_out=tuple(self.allow_out),
                deny_out=tuple(self.deny_out),
                dns_servers=None if self.dns_servers is None else tuple(self.dns_servers),
            )
        except ValidationError as invalid:
            raise InvalidRequest(f"network: {invalid.errors()[0]['ctx']['error']}.") from None


class Network(_Egress):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: Annotated[str, StringConstraints(pattern=r"^[!-~]{0,255}$")] | None = None
    https_ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=list, max_length=128)

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if PROTOCOL_PORT in self.https_ports:
            raise ValueError(f"httpsPorts cannot hold {PROTOCOL_PORT}, which is the sandbox protocol's")
        return self


class UpdateNetwork(_Egress):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")


class AutoResume(Body):
    enabled: bool = False


class Create(Body):
    not_built = {
        "mcp": ("the MCP gateway", ()),
        "iam": ("IAM tokens", ({},)),
        "volumeMounts": ("volumes", ([],)),
    }

    template_id: Text = Field(default="base", alias="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT_S
    metadata: dict[Text, Text] = Field(default_factory=dict)
    env_vars: Envs = Field(default_factory=dict)
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMb | None = Field(default=None, alias="memoryMB")
    disk_size_mb: int | None = Field(default=None, ge=1, alias="diskSizeMB")
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
    network: Network = Field(default_factory=Network)
    secure: bool = True
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = Field(default_factory=AutoResume)
    paused_retention_seconds: Retention | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.metadata.get(BOOT_KEY, "disk") != "disk":
            raise ValueError(f'the metadata {BOOT_KEY} can only be "disk"')
        if not re.fullmatch(r"[0-9]{1,12}", self.metadata.get(DISK_KEY, "0")):
            raise ValueError(f"the metadata {DISK_KEY} must be a whole number of MiB")
        if not re.fullmatch(NAME_PATTERN, self.metadata.get(RUN_KEY, "any")):
            raise ValueError(f"the metadata {RUN_KEY} must be {NAME_RULE}")
        every = self.metadata.get(CHECKPOINT_KEY, "1")
        if not (re.fullmatch(r"[0-9]{1,12}", every) and 1 <= int(every) <= MAX_CHECKPOINT_S):
            raise ValueError(f"the metadata {CHECKPOINT_KEY} must be whole seconds, from 1 to {MAX_CHECKPOINT_S}")
        if self.auto_resume.enabled and self.auto_pause and not self.auto_pause_memory:
            raise ValueError("autoResume needs the sandbox's memory, so autoPauseMemory cannot be false")
        return self

    def wanted(self, idempotency_key: str | None) -> NewSandbox:
        network = self.network
        options = Options(
            pause_on_timeout=self.auto_pause,
            pause_keeps_memory=self.auto_pause_memory,
            resume_on_traffic=self.auto_resume.enabled,
            timeout_s=self.timeout,
            retention_s=self.paused_retention_seconds,
            checkpoint_s=int(self.metadata.get(CHECKPOINT_KEY, 0)) or None,
            public_traffic=network.allow_public_traffic,
            expose_localhost=network.expose_localhost_ports,
            mask_host=network.mask_request_host or None,
            https_ports=tuple(network.https_ports),
        )
        return NewSandbox(
            template=self.template_id,
            timeout_s=self.timeout,
            metadata=self.metadata,
            envs=self.env_vars,
            cpu_count=self.cpu_count,
            memory_mb=self.memory_mb,
            disk_mb=self.disk_size_mb or int(self.metadata.get(DISK_KEY, 0)),
            from_disk=BOOT_KEY in self.metadata,
            network=network.policy(self.allow_internet_access),
            options=options,
            secure=self.secure,
            idempotency_key=idempotency_key,
            request_digest=idempotency_key
            and hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest(),
        )


class Connect(Body):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    memory: bool = True
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMb | None = Field(default=None, alias="memoryMB")


class Resume(Connect):
    not_built = {"autoPause": ("changing what a timeout does after the create", (False,))}


class SetTimeout(Body):
    timeout: Timeout


class Refresh(Body):
    duration: Timeout = 15


class SetRetention(Body):
    paused_retention_seconds: Retention | None = None


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class Fork(Body):
    # E2B's default is 15 s, though its older SDKs always send 300. Children that vanish so soon help nobody.
    timeout: Timeout = DEFAULT_TIMEOUT_S
    count: int = Field(default=1, ge=1)


class Snapshot(Body):
    name: Text | None = None
    memory: bool = True

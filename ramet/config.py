"""Settings, read from RAMET_* environment variables. docs/configuration.md lists them."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from ramet.errors import SetupError
from ramet.settings.audit import AuditSettings
from ramet.settings.builds import BuildSettings
from ramet.settings.catalogue import CatalogueSettings
from ramet.settings.cluster import ClusterSettings
from ramet.settings.database import DatabaseSettings
from ramet.settings.density import DensitySettings
from ramet.settings.gateway import GatewaySettings
from ramet.settings.images import ImageSettings
from ramet.settings.limits import LimitSettings
from ramet.settings.moves import MovesSettings
from ramet.settings.protocol import ProtocolSettings
from ramet.settings.scheduling import SchedulingSettings
from ramet.settings.sharing import SharingSettings
from ramet.settings.store import StoreSettings
from ramet.settings.telemetry import TelemetrySettings
from ramet.settings.words import Words

PREFIX = "RAMET_"


def user_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "ramet"


class Settings(
    BaseSettings,
    AuditSettings,
    BuildSettings,
    CatalogueSettings,
    GatewaySettings,
    ImageSettings,
    LimitSettings,
    ProtocolSettings,
    ClusterSettings,
    DatabaseSettings,
    DensitySettings,
    StoreSettings,
    SchedulingSettings,
    SharingSettings,
    MovesSettings,
    TelemetrySettings,
):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: user_directory("XDG_DATA_HOME", ".local/share"))
    cache: Path = Field(default_factory=lambda: user_directory("XDG_CACHE_HOME", ".cache"))
    config: Path | None = None
    bind: str = "127.0.0.1"
    port: int = Field(default=4747, ge=0, le=65535)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    agent_port: int = Field(default=4748, ge=1, le=65535)
    agent_token_file: Path | None = None

    engine: Literal["qemu", "firecracker"] = "qemu"
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    disks: Literal["qcow2", "overlaybd"] = "qcow2"
    uplink: Literal["auto", "slirp4netns", "veth", "none"] = "auto"
    images: Path | None = None
    debian_mirror: str = "http://deb.debian.org"

    firecracker_dir: Path = Path("/opt/ramet/firecracker")
    jail_first_uid: int = Field(default=700_000, ge=1000, le=2**31 - 2**17)
    spare_jails: int = Field(default=4, ge=0)
    disk_limit_mb_per_s: int = Field(default=1000, ge=0)
    disk_limit_iops: int = Field(default=50_000, ge=0)
    network_limit_mb_per_s: int = Field(default=250, ge=0)

    overlaybd_port: int = Field(default=9862, ge=1, le=65535)
    layers_port: int = Field(default=4749, ge=1, le=65535)
    upper_quota_mb: int = Field(default=16384, ge=64)

    egress_allow: Words = ()
    egress_deny: Words = ()
    dns_servers: Words = ()
    address_pool: str = "10.213.0.0/16"

    disk_reserve_mb: int = Field(default=512, ge=0)

    warm_pool: int = Field(default=2, ge=0)
    memory_cache_mb: int = Field(default=4096, ge=0)
    layer_cache_mb: int = Field(default=16384, ge=0)
    max_chain_depth: int = Field(default=16, ge=3, le=64)

    @field_validator("home", "cache", "config", "images")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as invalid:
        problems = (f"{PREFIX}{str(e['loc'][0]).upper()}={e['input']}: {e['msg']}." for e in invalid.errors())
        raise SetupError("\n".join(problems)) from None


def unknown_variables() -> list[str]:
    """RAMET_* variables that are no setting, and so most likely misspelt."""
    known = {PREFIX + name.upper() for name in Settings.model_fields}
    ours = (name for name in os.environ if name.startswith(PREFIX) and not name.startswith(PREFIX + "TEST_"))
    return sorted(name for name in ours if name not in known)

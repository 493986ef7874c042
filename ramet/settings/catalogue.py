"""How the control plane queues builds and takes uploads. docs/templates.md describes these."""

import re

from pydantic import BaseModel, Field, field_validator

from ramet.settings.words import Words

_COMMON_OFFICIAL_IMAGES = """
    almalinux alpine amazoncorretto amazonlinux archlinux bash buildpack-deps busybox centos clojure composer dart
    debian docker eclipse-temurin elixir erlang fedora gcc golang gradle groovy haskell httpd julia mariadb maven mongo
    mysql nginx node openjdk oraclelinux perl php postgres pypy python r-base redis rockylinux ruby rust swift ubuntu
"""


class CatalogueSettings(BaseModel):
    template_cpu_count: int = Field(default=2, ge=1, le=32)
    template_memory_mb: int = Field(default=1024, ge=128, multiple_of=2)
    base_images: Words = ("e2bdev/base",)
    short_image_names: Words = tuple(_COMMON_OFFICIAL_IMAGES.split())
    first_use_wait_s: float = Field(default=50, ge=0)
    ecr_endpoint: str | None = Field(default=None, pattern=r"^https?://[^/\s]+/?$")

    max_builds_under_way: int = Field(default=500, ge=1)
    max_build_steps: int = Field(default=1000, ge=0)
    max_upload_mb: int = Field(default=65536, ge=1)
    upload_url_s: int = Field(default=3600, ge=1, le=7 * 24 * 3600)
    build_history_days: int = Field(default=30, ge=1, le=36500)

    max_queued_imports: int = Field(default=200_000, ge=1)
    import_concurrency: int = Field(default=2, ge=1)
    import_pause_s: float = Field(default=30, gt=0)
    imports_per_hour: Words = ()

    @field_validator("imports_per_hour")
    @classmethod
    def _rates(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for word in words:
            if not re.fullmatch(r"[^=/]+=[1-9][0-9]{0,8}", word):
                raise ValueError(f"{word} is not REGISTRY=NUMBER")
        return words

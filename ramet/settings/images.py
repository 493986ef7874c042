"""Where images come from, and how large they may be. docs/container-images.md describes these."""

import re
from pathlib import Path

from pydantic import BaseModel, Field, field_validator

from ramet.settings.words import Words

_HOST = r"(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?"


def _check(words: tuple[str, ...], pattern: str, form: str) -> tuple[str, ...]:
    for word in words:
        if not re.fullmatch(pattern, word.lower()):
            raise ValueError(f"{word} is not {form}")
    return tuple(word.lower() for word in words)


class ImageSettings(BaseModel):
    registries: Words = ("*",)
    registry_mirrors: Words = ()
    plain_http_registries: Words = ()
    registry_ca_file: Path | None = None
    registry_connections: int = Field(default=6, ge=1)
    registry_requests_per_s: float = Field(default=20, gt=0)
    registry_patience_s: float = Field(default=120, ge=0)

    max_image_mb: int = Field(default=65536, ge=1)
    max_image_files: int = Field(default=5_000_000, ge=1)
    max_image_layers: int = Field(default=256, ge=1)
    concurrent_unpacks: int = Field(default=4, ge=1)
    image_cache_mb: int = Field(default=32768, ge=0)

    @field_validator("registries")
    @classmethod
    def _patterns(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return _check(words, rf"\*|(?:\*\.)?{_HOST}", "HOST[:PORT], *.DOMAIN or *")

    @field_validator("plain_http_registries")
    @classmethod
    def _hosts(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return _check(words, _HOST, "HOST[:PORT]")

    @field_validator("registry_mirrors")
    @classmethod
    def _pairs(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return _check(words, rf"{_HOST}={_HOST}(?:/[a-z0-9._-]+)*", "REGISTRY=HOST[:PORT][/PREFIX]")

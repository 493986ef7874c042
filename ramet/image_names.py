"""How a user refers to a container image: `[registry/]repository[:tag][@digest]`, with Docker's defaults."""

import re
from dataclasses import dataclass, replace
from typing import Self

from ramet.build_wire import BadImage

DOCKER_HUB = "docker.io"
MAX_LENGTH = 512

_OTHER_HUB_NAMES = ("index.docker.io", "registry-1.docker.io")
_REGISTRY = re.compile(r"(?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(
    rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}|sha512:[0-9a-f]{{128}}))?",
    re.ASCII,
)


def names_a_registry(text: str) -> bool:
    first, slash, _ = text.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def registry_name(host: str) -> str:
    return DOCKER_HUB if host.lower() in _OTHER_HUB_NAMES else host.lower()


@dataclass(frozen=True)
class ImageName:
    registry: str
    repository: str
    tag: str | None
    """`latest` if the text has neither a tag nor a digest."""
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        host, _, rest = text.partition("/") if names_a_registry(text) else (DOCKER_HUB, "", text)
        registry = registry_name(host)
        if len(text) > MAX_LENGTH or not _REGISTRY.fullmatch(registry) or not (found := _REST.fullmatch(rest)):
            return None
        repository = f"library/{found[1]}" if registry == DOCKER_HUB and "/" not in found[1] else found[1]
        return cls(registry, repository, found[2] or (None if found[3] else "latest"), found[3])

    @classmethod
    def of(cls, text: str) -> Self:
        if name := cls.parse(text):
            return name
        raise BadImage(
            f"{text[:200]!r} is not an image reference. Write [registry/]repository[:tag][@sha256:digest], "
            "with the repository in lower case and no http:// or https://."
        )

    @property
    def by_tag(self) -> str | None:
        return str(replace(self, digest=None)) if self.tag else None

    @property
    def by_digest(self) -> str | None:
        return str(replace(self, tag=None)) if self.digest else None

    def __str__(self) -> str:
        tag, digest = f":{self.tag}" if self.tag else "", f"@{self.digest}" if self.digest else ""
        return f"{self.registry}/{self.repository}{tag}{digest}"

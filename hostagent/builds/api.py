"""The agent's routes for builds, uploads and images: all that is under BUILD_PREFIX."""

from starlette.types import ASGIApp

from hostagent.builds.service import Builds
from ramet.web import new_app


def create_app(builds: Builds) -> ASGIApp:
    return new_app("Ramet builds", 16 << 20)

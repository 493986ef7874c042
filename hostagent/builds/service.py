"""The builds of this host."""

from hostagent.admission import Admission
from hostagent.capture import Capturer
from hostagent.launcher import Launcher
from hostagent.storage import Storage
from hostagent.templates.booted import BootedTemplates
from ramet.config import Settings


class Builds:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        launcher: Launcher,
        capturer: Capturer,
        templates: BootedTemplates,
        admission: Admission,
    ) -> None:
        pass

    async def close(self) -> None:
        pass

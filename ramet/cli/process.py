"""Sets up logging and limits, for every command that runs VMs or serves."""

import logging
import os
import resource
import sys

import structlog

from ramet.config import Settings
from ramet.progress import console


def prepare_process(settings: Settings) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(
                colors=console.is_terminal, exception_formatter=structlog.dev.plain_traceback
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)  # It calls every VM's end an error.
    os.umask(0o077)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Threads that compare pages hold the GIL, and by default the event loop would wait 5 ms for it every time.
    sys.setswitchinterval(0.0005)

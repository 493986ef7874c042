"""Any fault of the helper's own ends it: no guest may stay connected behind a firewall that nobody updates."""

import os
import threading
import traceback
from collections.abc import Callable


def or_die(work: Callable[[], object]) -> None:
    try:
        work()
    except BaseException:
        try:
            traceback.print_exc()
        finally:  # Printing fails when the agent, which reads it, is gone.
            os._exit(1)


def start_vital_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=or_die, args=(work,), daemon=True).start()

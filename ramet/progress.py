"""Long work, shown as named steps."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.text import Text

from ramet.plain_text import visible

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

QUIET_FOR_AT_MOST_S = 15


@contextmanager
def step(title: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows what the step is doing now. A log gets a line of that now and then."""
    began = last_shown = time.monotonic()
    if not console.is_terminal:
        console.print(f"{title} ...")
    with console.status(Text(title)) as status:

        def show(detail: str) -> None:
            nonlocal last_shown
            status.update(Text(f"{title}: {detail}", no_wrap=True, overflow="ellipsis"))
            if not console.is_terminal and time.monotonic() - last_shown > QUIET_FOR_AT_MOST_S:
                last_shown = time.monotonic()
                console.print(f"  {detail}")

        yield show
    console.print(f"{title}: done in {time.monotonic() - began:.1f} s")


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """For work that is mostly quick. Only a terminal sees it, and only while it lasts."""
    with console.status(Text(visible(title))) if console.is_terminal else nullcontext():
        yield


def complain(error: Exception) -> None:
    """A message may quote a path or a name that a sandbox chose."""
    console.print("Error: " + "\n".join(map(visible, str(error).split("\n"))))

"""The steps that make the template out of `base`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.interpreter.guest import PORT
from ramet.interpreter.wheels import PYTHON, download_wheels, find_wheels

if TYPE_CHECKING:
    from e2b.template.main import TemplateFinal

# The SDKs ask for the first.
NAMES = ("code-interpreter-v1", "code-interpreter")
CPU_COUNT, MEMORY_MB = 1, 1024

_PACKAGE = "ramet_interpreter"
_WHEELS = "/var/cache/ramet-wheels"
# Root's programs compile what they import, which is a small part of what pip would.
_INSTALL = f"pip install --no-index --no-deps --no-compile --quiet {_WHEELS}/*.whl && rm -r {_WHEELS}"
# Code runs as root, as on E2B. The server is started anew if some of that code kills it.
_START = (
    'exec sudo -EH env "PATH=$PATH" sh -c '
    f"'while python3 -P -m {_PACKAGE}.server; status=$?; [ $status -gt 128 ]; do :; done; exit $status'"
)


@contextmanager
def template(wheels: Path | None = None, *, science: bool = True) -> Iterator["TemplateFinal"]:
    """Yields what `Template.build` takes. Without `wheels`, a directory that `download_wheels` filled, it runs that.

    `science` adds numpy, pandas and matplotlib.
    """
    from e2b import Template, wait_for_port  # It is slow to import, and the services use only NAMES.

    with tempfile.TemporaryDirectory(prefix="ramet-interpreter-") as name:
        context = Path(name)
        shutil.copytree(Path(__file__).with_name("guest"), context / "server", ignore=shutil.ignore_patterns("__py*"))
        (context / "wheels").mkdir()
        if wheels is None:
            download_wheels(context / "wheels", science=science)
        for wheel in find_wheels(wheels, science=science) if wheels else ():
            shutil.copyfile(wheel, context / "wheels" / wheel.name)
        yield (
            Template(file_context_path=context)
            .from_template("base")
            .copy("wheels", _WHEELS, user="root", gzip=False)
            .run_cmd(_INSTALL, user="root")
            .copy("server", f"/usr/local/lib/python{PYTHON}/dist-packages/{_PACKAGE}", user="root", mode=0o755)
            .set_start_cmd(_START, wait_for_port(PORT))
        )

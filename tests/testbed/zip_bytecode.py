"""Loaded by a testbed VM's own Python. Keeps the bytecode of what is imported from zip files.

Ansible sends each task as a zip of source files, and under emulation compiling them is most of a task's time.
"""

import marshal
import os
import zipimport
from contextlib import suppress
from importlib.util import source_hash

_DIRECTORY = f"/var/tmp/zip-bytecode-{os.geteuid()}"
_compile_source = zipimport._compile_source


def _compile_once(name, source):
    # pathlib would take longer to import than this saves on a small task.
    path = f"{_DIRECTORY}/{source_hash(source).hex()}"
    with suppress(OSError, EOFError, ValueError), open(path, "rb") as file:  # noqa: PTH123
        return marshal.loads(file.read())
    code = _compile_source(name, source)
    with suppress(OSError):
        os.makedirs(_DIRECTORY, mode=0o700, exist_ok=True)  # noqa: PTH103
        with open(path, "wb") as file:  # noqa: PTH123
            marshal.dump(code, file)
    return code


zipimport._compile_source = _compile_once

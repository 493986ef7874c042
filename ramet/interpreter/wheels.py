"""The Python packages of the template. They are fetched outside the build, which so needs no network."""

import platform
import subprocess
import sys
from pathlib import Path

from ramet.errors import SetupError

# Those of Debian 12, which `base` is.
PYTHON, GLIBC_MINOR = "3.11", 36

# IPython and what it needs, but for jedi: that only completes names, and is thousands of files.
CORE = {
    "asttokens": "3.0.2",
    "executing": "2.3.0",
    "ipython": "9.19.1",
    "ipython_pygments_lexers": "1.2.0",
    "matplotlib_inline": "0.2.2",
    "pexpect": "4.9.0",
    "prompt_toolkit": "3.0.53",
    "psutil": "7.2.2",
    "ptyprocess": "0.7.0",
    "pure_eval": "0.2.4",
    "pygments": "2.21.1",
    "stack_data": "0.6.3",
    "traitlets": "5.16.1",
    "typing_extensions": "4.16.0",
    "wcwidth": "0.9.6",
}
# matplotlib 3.11 and pandas 3 break code that was written for E2B, such as boxplot(labels=).
SCIENCE = {
    "contourpy": "1.3.3",
    "cycler": "0.12.1",
    "fonttools": "4.69.1",
    "kiwisolver": "1.5.1",
    "matplotlib": "3.10.9",
    "numpy": "2.4.6",
    "packaging": "26.4",
    "pandas": "2.3.3",
    "pillow": "13.0.0",
    "pyparsing": "3.3.4",
    "python_dateutil": "4.0.0",
    "pytz": "2026.6",
    "tzdata": "2026.6",
}


def _pins(science: bool) -> dict[str, str]:
    return CORE | SCIENCE if science else CORE


def _matches(directory: Path, name: str, version: str) -> list[Path]:
    return sorted(directory.glob(f"{name}-{version}-*.whl"))


def download_wheels(directory: Path, *, science: bool = True) -> None:
    """Fetch those that the directory lacks, for this machine's architecture, from the index that pip is set to use."""
    wanted = [
        f"{name}=={version}" for name, version in _pins(science).items() if not _matches(directory, name, version)
    ]
    if not wanted:
        return
    tags = ["2014", *(f"_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *(f"--platform=manylinux{tag}_{platform.machine()}" for tag in tags),
        *(f"--python-version={PYTHON}", f"--dest={directory}", *wanted),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise SetupError(
            f"pip could not download the interpreter's packages:\n{done.stderr.strip()[-2000:]}\n"
            "On a machine that can, run `ramet templates build-interpreter --download-only --wheels DIR`, and "
            "bring that directory here."
        )


def find_wheels(directory: Path, *, science: bool) -> list[Path]:
    found = {f"{name} {version}": _matches(directory, name, version) for name, version in _pins(science).items()}
    if missing := [pin for pin, paths in found.items() if not paths]:
        raise SetupError(f"{directory} has no wheel of {', '.join(missing)}. Fill it with --download-only.")
    return [paths[0] for paths in found.values()]

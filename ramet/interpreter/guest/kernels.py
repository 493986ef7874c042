"""The kinds of kernel: how each is started, and how a request is put to it."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

Envs = dict[str, str]
_ALIASES = {"": "python", "py": "python", "python3": "python", "sh": "bash", "js": "javascript", "ts": "typescript"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, blame: str = "workload", code: str = "invalid_request") -> None:
        super().__init__(f"{message} [{blame}:{'not_found' if status == 404 else code}]")
        self.status = status


def _module(name: str) -> list[str]:
    # With -P a file of the user's, such as json.py, cannot take the place of a module that the kernel needs.
    return [sys.executable, "-P", "-m", f"{__package__}.{name}"]


class Kind:
    def __init__(self, language: str, command: list[str]) -> None:
        """The number of the kernel's socket is added to the command."""
        self.language, self.command = language, command

    def check(self, code: str, envs: Envs) -> None:
        pass

    def request(self, code: str, lasting: Envs, passing: Envs) -> bytes:
        """`lasting` variables are set for good, and `passing` ones for this code alone."""
        return json.dumps({"code": code, "lasting": lasting, "passing": passing}).encode() + b"\n"


def _is_shell_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name))


class Bash(Kind):
    def check(self, code: str, envs: Envs) -> None:
        if "\0" in code or not all(map(_is_shell_name, envs)):
            raise Refusal(400, "Bash takes no NUL in code, and only letters, digits and '_' in a variable's name.")

    def request(self, code: str, lasting: Envs, passing: Envs) -> bytes:
        exports = [f"export {name}={shlex.quote(value)};" for name, value in lasting.items() if _is_shell_name(name)]
        prefix = [f"{name}={shlex.quote(value)}" for name, value in passing.items()]
        # Sourced, so that an interrupt can return from it, and what it declares stays.
        line = " ".join([*exports, *prefix, f"source /dev/fd/99 99<<<{shlex.quote(code)}"])
        return line.encode(errors="replace") + b"\0"


class Jupyter(Kind):
    def check(self, code: str, envs: Envs) -> None:
        if envs:
            raise Refusal(400, f"Ramet does not support envs for one run of {self.language} code.", code="unsupported")


def language_named(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def kind_of(language: str) -> Kind:
    if language == "python":
        return Kind(language, _module("python_kernel"))
    if language == "bash":
        return Bash(language, ["bash", str(Path(__file__).with_name("kernel.bash"))])
    # Asked of a new process, as one may have been installed since this one began.
    listing = subprocess.run(_module("jupyter_kernel"), capture_output=True, text=True)
    installed: dict[str, str] = json.loads(listing.stdout) if listing.returncode == 0 else {}
    if language not in installed:
        raise Refusal(
            400,
            f"The language '{language}' is not installed. This sandbox runs "
            f"{', '.join(sorted({'python', 'bash', *installed}))}. To add one, install jupyter_client and its kernel.",
            code="unsupported",
        )
    return Jupyter(language, [*_module("jupyter_kernel"), installed[language]])

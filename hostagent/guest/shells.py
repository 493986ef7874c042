"""Starting a login shell in any image: with or without bash, and with a profile that may reset its variables."""

import errno
import posixpath
import re
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from hostagent.guest.client import Guest
from hostagent.guest.messages import Command
from hostagent.guest.streams import GuestError, Stream
from ramet.errors import InvalidRequest

BASH = "/bin/bash"
_FALLBACKS = ("/bin/sh", "sh")
_SHELLS = ("bash", "sh", "dash", "ash")

# The script travels in a variable, so that the command keeps its line numbers and `ps` shows no values.
_CARRIER = "RAMET_ENV"
_RESTORE = f'eval "${_CARRIER}"'
_MAX_SCRIPT_BYTES = 64 * 1024
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELLS_OWN = re.compile(r"_|BASH.*|(OLD)?PWD|SHLVL|SHELLOPTS|E?UID|PPID|IFS|PS[0-4]|PROMPT_COMMAND|COLUMNS|LINES")
# A reset leaves the system's directories in PATH. What the profile then put before and after them stays there.
_MERGE_PATH = (
    "_before= _after= _past= _rest=$PATH:;"
    'while [ -n "$_rest" ];do _one=${_rest%%:*} _rest=${_rest#*:};case $_one in "");;'
    "/bin|/sbin|/usr/bin|/usr/sbin|/usr/games|/usr/local/bin|/usr/local/sbin|/usr/local/games)_past=1;;"
    '*)if [ -z "$_past" ];then _before=$_before$_one:;'
    'else case :$_wanted: in *:"$_one":*);;*)_after=$_after:$_one;esac;fi;esac;done;'
    'export PATH="$_before$_wanted$_after";unset _before _after _past _rest _one _wanted'
)


class NoShell(InvalidRequest):
    code = "no_shell"


def _script(envs: Mapping[str, str]) -> str:
    """Puts back each variable that the profile has replaced. One that it has only added to, as to a list, stays."""
    script = f"unset {_CARRIER}"
    for name in sorted(envs, key=lambda name: (name != "PATH", len(envs[name]))):
        if not _NAME.fullmatch(name) or _SHELLS_OWN.fullmatch(name):
            continue
        value = shlex.quote(envs[name])
        mend = f"_wanted={value};{_MERGE_PATH}" if name == "PATH" else f"command export {name}={value}"
        line = f";case :${{{name}-}}: in *:{value}:*);;*){mend};esac"
        if len(script.encode(errors="replace")) + len(line.encode(errors="replace")) > _MAX_SCRIPT_BYTES:
            break
        script += line
    return script


def _through(program: str, command: Command) -> Command:
    """The command as `program` runs it, with the variables restored once the profile has been read."""
    shell, arguments, envs = posixpath.basename(program), list(command.arguments[1:]), dict(command.envs)
    if shell in _SHELLS and arguments[:-1] in (["-l", "-c"], ["-lc"], ["--login", "-c"]):
        arguments[-1] = f"{_RESTORE}; {arguments[-1]}"
        envs[_CARRIER] = _script(envs)
    elif shell == "bash" and arguments == ["-i", "-l"]:
        once = f"export -n PROMPT_COMMAND;PROMPT_COMMAND=${{PROMPT_COMMAND/'{_RESTORE}'/:}}"
        envs[_CARRIER] = f"{_script(envs)};{once}"
        envs["PROMPT_COMMAND"] = f"{_RESTORE}\n{envs.get('PROMPT_COMMAND', '')}".rstrip()
    elif shell in _SHELLS and arguments == ["-i", "-l"]:
        arguments = ["-l", "-c", f"{_RESTORE}; exec {shlex.quote(program)} -i"]
        envs[_CARRIER] = _script(envs)
    return replace(command, arguments=[program, *arguments], envs=envs)


async def spawn(guest: Guest, command: Command) -> Stream:
    """Like `Guest.spawn`, but returns once the command has started. Any program but a login shell runs as it is."""
    asked = command.arguments[0]
    for program in (asked, *_FALLBACKS) if asked == BASH else (asked,):
        with ExitStack() as unless_started:
            stream = unless_started.enter_context(guest.spawn(_through(program, command)))
            try:
                await stream.info()
            except GuestError as error:
                if asked == BASH and (error.number, error.subject) == (errno.ENOENT, program):
                    continue
                raise
            unless_started.pop_all()
            return stream
    raise NoShell(
        "The image has neither /bin/bash nor /bin/sh, so it cannot run a shell command. "
        "Add a shell to it, or name a program of its own with `shell=`."
    )

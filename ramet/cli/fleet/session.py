"""A connection to one host, through Fabric."""

import io
import logging
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

import fabric
import paramiko
from invoke.context import Context
from invoke.exceptions import CommandTimedOut, ThreadException
from paramiko.kex_curve25519 import KexCurve25519

from ramet.cli.fleet.hosts import Failed, Host, Unreachable
from ramet.cli.fleet.openssh import Route

# It would print a traceback for each host that is down.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

KEEPALIVE_S = 15
GRACE_S = 30
_TIMED_OUT, _SESSION_LOST = 124, -1
_RSA = ("rsa-sha2-512", "rsa-sha2-256", "ssh-rsa")
_KEY_TYPES = ("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", *_RSA)


@dataclass(frozen=True)
class Ran:
    status: int
    stdout: str
    stderr: str


def _transport(sock: socket.socket, **options: Any) -> paramiko.Transport:
    """Paramiko knows X25519 only by the name that it had before RFC 8731, which a hardened server may not offer."""
    transport: Any = paramiko.Transport(sock, **options)
    transport._kex_info = {"curve25519-sha256": KexCurve25519, **transport._kex_info}
    transport.get_security_options().kex += ("curve25519-sha256",)
    return cast("paramiko.Transport", transport)


class _OnlyKnownKeys(paramiko.MissingHostKeyPolicy):
    """Fabric's default accepts any key. Paramiko is given none, so this judges every one."""

    def __init__(self, route: Route) -> None:
        self._route, self._keys = route, route.known_keys()

    def other_types(self) -> list[str]:
        """A server has keys of several types, and must show one that can be recognised."""
        known = {name for kind in self._keys.values() for name in (_RSA if kind in _RSA else [kind])}
        return [kind for kind in _KEY_TYPES if kind not in known] if known else []

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if key.asbytes() in self._keys:
            return
        name = self._route.known_as
        if self._keys:
            raise Unreachable(
                f"Its host key has changed, to {key.fingerprint}. If the machine was reinstalled, replace the line "
                f"for {name} in known_hosts."
            )
        raise Unreachable(
            f"Its host key, {key.fingerprint}, is not in known_hosts as {name}. Check and accept it: "
            f"{self._route.by_hand()}"
        )


class Session:
    def __init__(self, host: Host, timeout_s: int) -> None:
        self.host, self._timeout_s = host, timeout_s
        self._undo, self._proxy_errors = ExitStack(), io.BytesIO()
        self._context: Any = None

    def open(self) -> None:
        if self.host.is_local:
            self._context, self._is_root = Context(), os.geteuid() == 0
            return
        route, patience_s = Route(self.host), self.host.connect_timeout_s
        policy = _OnlyKnownKeys(route)
        options: dict[str, object] = {
            "key_filename": route.key_files(),
            "look_for_keys": False,
            "password": self.host.password,
            "transport_factory": _transport,
            "disabled_algorithms": {"keys": policy.other_types()},
            **dict.fromkeys(("banner_timeout", "auth_timeout", "channel_timeout"), patience_s),
        }
        if command := route.proxy_command():
            options["sock"] = self._through(command)
        # Lazy, so that it reads neither ssh_config nor a fabric.yml.
        config = fabric.Config(lazy=True)
        self._context = fabric.Connection(
            route.address, route.user, route.port, config, connect_timeout=patience_s, connect_kwargs=options
        )
        self._context.client.set_missing_host_key_policy(policy)
        self._undo.callback(self._context.client.close)
        self._is_root = route.user == "root"
        try:
            self._context.open()
        except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
            raise Unreachable(self._why_not(route, error)) from None
        self._context.transport.set_keepalive(KEEPALIVE_S)

    def _why_not(self, route: Route, error: Exception) -> str:
        transport = self._context.client.get_transport()
        if transport and transport.is_active() and transport.initial_kex_done:
            # Paramiko's error is about the last key that it tried, as the last type that it took it for.
            keys = ", ".join(route.key_files()) or "no key file"
            return f"It let {route.user} in with neither ssh-agent nor {keys}. A key with a passphrase needs the agent."
        self._proxy_errors.seek(0)
        said = getattr(error, "strerror", None) or str(error)
        cause = self._proxy_errors.read().decode(errors="replace") or said or "it closed the connection"
        return f"{route.address} port {route.port}: {' '.join(cause.split())}"

    def _through(self, command: str) -> socket.socket:
        """Paramiko's own ProxyCommand spins once its program has ended, and drops what that said."""
        ours, theirs = socket.socketpair()
        self._proxy_errors = self._undo.enter_context(tempfile.TemporaryFile())  # type: ignore[assignment]  # noqa: SIM115
        with theirs:
            streams: Any = {"stdin": theirs, "stdout": theirs, "stderr": self._proxy_errors}
            proxy = subprocess.Popen(command, shell=True, start_new_session=True, **streams)

        def end() -> None:
            with suppress(ProcessLookupError):
                os.killpg(proxy.pid, signal.SIGTERM)
            proxy.wait()

        self._undo.callback(end)
        return self._undo.enter_context(ours)

    def close(self) -> None:
        self._undo.close()

    def run(self, script: str, *, sudo: bool) -> Ran:
        elevates = sudo and not self._is_root
        password = self.host.sudo_password if elevates else None
        # sudo may not ask. The password must still be taken, or sending it could meet a channel that has closed.
        words = ["sh", "-c", f"{'cat >/dev/null; ' if password else ''}exec </dev/null; {script}"]
        if self._timeout_s:  # On the host, since a command outlives a closed channel.
            words = ["timeout", "--kill-after=5", str(self._timeout_s), *words]
        if elevates:
            words = ["sudo", *(["-S", "-p", ""] if password else ["-n"]), "--", *words]
        stdin = io.StringIO(f"{password}\n") if password else False
        limit_s = self._timeout_s + GRACE_S if self._timeout_s else None
        try:
            result = self._context.run(
                shlex.join(words), hide=True, warn=True, in_stream=stdin, encoding="utf-8", timeout=limit_s
            )
        except CommandTimedOut:
            raise Unreachable(f"It did not answer in {limit_s} s.") from None
        except (paramiko.SSHException, OSError, EOFError, ThreadException):
            result = None
        if result is None or (result.exited == _SESSION_LOST and not self.host.is_local):
            raise Unreachable("The session ended before the command did, which may run on.")
        late = f"Stopped after {self._timeout_s} s: see --timeout.\n"
        is_late = self._timeout_s and result.exited == _TIMED_OUT
        return Ran(result.exited, result.stdout, result.stderr + (late if is_late else ""))

    def as_root(self, script: str) -> str:
        """Its output, if it succeeds."""
        ran = self.run(script, sudo=True)
        if ran.status != 0:
            raise failure(ran)
        return ran.stdout


def failure(ran: Ran) -> Failed:
    last = (ran.stderr.strip().splitlines() or [f"A command ended with status {ran.status}."])[-1]
    needs_password = last.startswith("sudo:") and "password" in last
    return Failed(last.removeprefix("Error: ") + (". Set ansible_become_password." if needs_password else ""))

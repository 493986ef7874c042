"""Which DNS servers answer guests. Call these from the host's network namespace."""

import socket
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

_RESOLV_CONF = Path("/etc/resolv.conf")
_BEHIND_SYSTEMD_STUB = Path("/run/systemd/resolve/resolv.conf")


def current(configured: Sequence[str]) -> Sequence[str]:
    """Read anew each time, since a host's servers change with its network. With none named, libc asks loopback."""
    return configured or _named_in(_RESOLV_CONF) or ["127.0.0.1"]


def routable(configured: Sequence[str]) -> str | None:
    """A server that a guest's packets can reach with no relay: IPv4, and not on the host itself."""
    servers = configured or [*_named_in(_RESOLV_CONF), *_named_in(_BEHIND_SYSTEMD_STUB)]
    return next((server for server in servers if ":" not in server and not _is_own(server)), None)


def _named_in(resolv_conf: Path) -> list[str]:
    try:
        lines = [line.split() for line in resolv_conf.read_text(errors="replace").splitlines()]
    except OSError:
        return []
    return [words[1] for words in lines if len(words) > 1 and words[0] == "nameserver" and _is_address(words[1])]


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def _is_own(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 53))  # It only picks a route.
        except OSError:
            return False
        return ip_address(address).is_loopback or probe.getsockname()[0] == probe.getpeername()[0]

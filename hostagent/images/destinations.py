"""Where a pull may connect: the operator's rules, applied to the addresses that are really dialled."""

import asyncio
import socket
import ssl
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Any

import httpcore
import httpx

from hostagent.network import ranges
from ramet.build_wire import BadImage
from ramet.config import Settings
from ramet.errors import SetupError
from ramet.image_names import DOCKER_HUB, registry_name

HUB_API, HUB_TOKENS = "registry-1.docker.io", "auth.docker.io"
ADDRESS_TIMEOUT_S = 10
_GLOBAL_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
_PORTS = {"http": 80, "https": 443}


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        closed = (*ranges.NEVER, *ranges.METADATA, *ranges.PRIVATE)
        return address.is_global and not ranges.within(IPv4Network(address), closed)
    inner = IPv4Address(address.packed[12:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address.is_global and address in _GLOBAL_UNICAST


def _spellings(host: str, port: int, *, plain: bool) -> set[str]:
    """The ways in which a setting may name this."""
    host = f"[{host}]" if ":" in host else host
    return {f"{host}:{port}", *([host] if port == _PORTS["http" if plain else "https"] else [])}


class Rules:
    def __init__(self, settings: Settings) -> None:
        self._mirrors = [
            (registry_name(a), b) for a, _, b in (each.partition("=") for each in settings.registry_mirrors)
        ]
        self._plain = set(settings.plain_http_registries)
        self._suffixes = tuple(each[1:] for each in settings.registries if each.startswith("*."))
        self._any = "*" in settings.registries
        self._named = {*settings.registries, *(mirror.partition("/")[0] for _, mirror in self._mirrors)}
        if DOCKER_HUB in map(registry_name, settings.registries):
            self._named |= {HUB_API, HUB_TOKENS}

    def mirrors_of(self, registry: str) -> list[str]:
        """Each is a host, and maybe a prefix for repositories."""
        return [mirror for name, mirror in self._mirrors if name == registry]

    def url_of(self, host: str) -> httpx.URL:
        return httpx.URL(f"{'http' if host in self._plain else 'https'}://{HUB_API if host == DOCKER_HUB else host}")

    def is_named(self, host: str, port: int) -> bool:
        plain = bool(self._plain & _spellings(host, port, plain=True))
        return bool(self._named & (_spellings(host, port, plain=plain) | _spellings(host, port, plain=False)))

    def refusal(self, url: httpx.URL) -> str | None:
        """A clause that says why a pull may not ask for this, if that is so."""
        if url.scheme not in _PORTS or not url.raw_host or not 0 < (url.port or 1) < 1 << 16:
            return "that is no HTTP address"
        host, port, plain = url.raw_host.decode(), url.port or _PORTS[url.scheme], url.scheme == "http"
        names = _spellings(host, port, plain=plain)
        if not (self._any or self.is_named(host, port) or any(name.endswith(self._suffixes) for name in names)):
            return "RAMET_REGISTRIES does not list it"
        if plain and not self._plain & names:
            return "it is plain HTTP, and RAMET_PLAIN_HTTP_REGISTRIES does not list it"
        return None


class _Dialler(httpcore.AsyncNetworkBackend):
    """Looks a name up once, and connects to an address that it has checked, so a second answer cannot differ."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._sockets = rules, httpcore.AnyIOBackend()

    async def _addresses(self, host: str, port: int) -> list[str]:
        is_named = self._rules.is_named(host, port)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise BadImage(f"{host[:200]!r} is not a host name.") from None
        except socket.gaierror as error:
            if error.errno == socket.EAI_NONAME and not is_named and host not in (HUB_API, HUB_TOKENS):
                raise BadImage(f"There is no host named {host}.") from None
            raise httpcore.ConnectError(f"cannot look its name up: {error.strerror}") from None
        addresses = [str(address[0]) for *_, address in found if is_named or is_public(ip_address(address[0]))]
        if not addresses:
            raise BadImage(
                f"Cannot pull from {min(_spellings(host, port, plain=False), key=len)}: its address is not a public "
                "one, and RAMET_REGISTRIES does not name it."
            )
        return addresses

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        *others, last = (await self._addresses(host, port))[:8]
        for address in others:
            try:
                return await self._sockets.connect_tcp(address, port, ADDRESS_TIMEOUT_S)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
        return await self._sockets.connect_tcp(last, port, timeout)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def open_pool(rules: Rules, settings: Settings) -> httpcore.AsyncConnectionPool:
    """Below httpx, so there are no cookies, proxies, decompression, or log lines with signed URLs."""
    tls = ssl.create_default_context()
    if settings.registry_ca_file:
        try:
            tls.load_verify_locations(settings.registry_ca_file)
        except OSError as error:
            raise SetupError(f"Cannot read RAMET_REGISTRY_CA_FILE={settings.registry_ca_file}: {error}") from None
    return httpcore.AsyncConnectionPool(
        tls, max_connections=None, max_keepalive_connections=32, keepalive_expiry=15, network_backend=_Dialler(rules)
    )

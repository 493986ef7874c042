"""`ramet smoke`: one sandbox's whole life through the official SDK, as a client would see it."""

import os
import secrets
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from json import JSONDecodeError

import httpx
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState
from e2b.connection_config import ApiParams
from e2b.exceptions import RateLimitException, ServiceBusyException

from ramet import home
from ramet.cli.api_client import ApiClient
from ramet.config import Settings
from ramet.errors import RametError
from ramet.progress import console, step
from ramet.remote.endpoint import LOOPBACK, check_not_e2b

LABEL = "ramet-smoke"
RETRY_INTERVAL_S = 1
MOST_CALLS = 24
"""A sandbox must outlive this many calls that each take all their time. It ends by itself if the test is killed."""
FILE = "/home/user/smoke.txt"
# Its count is only in memory, so a sandbox that was booted anew cannot pass for one that was restored.
COUNTER = "mkfifo ask answer; n=0; echo; while read <ask; do echo $((++n)) >answer; done"
COUNT = "echo >ask; read n <answer; echo $n"


class SmokeFailed(RametError):
    code = "smoke_failed"


@contextmanager
def _step(title: str) -> Iterator[Callable[[str], None]]:
    try:
        with step(title) as show:
            yield show
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise SmokeFailed(f'The smoke test failed at the step "{title}": {cause}') from None


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SmokeFailed(f"{what} is {found!r}, and should be {wanted!r}.")


def _may_pass(error: Exception) -> bool:
    """As while a cluster comes up: nothing listens, a balancer has no control plane, or there is no host or base."""
    if isinstance(error, SandboxException):
        return isinstance(error, RateLimitException) or error.status_code in (502, 504)
    is_absent = isinstance(error, httpx.TransportError | ConnectionError) and "certificate" not in str(error).lower()
    # The SDK reads a balancer's own error page as JSON.
    return is_absent or isinstance(error, ServiceBusyException | JSONDecodeError)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError:
        return False


class Smoke:
    def __init__(self, url: str, key: str, sandbox_url: str | None, timeout_s: int) -> None:
        self._url, self._timeout_s, self._lifetime_s = url, timeout_s, MOST_CALLS * timeout_s
        self._tries_names = sandbox_url is None
        # Every address is given, since the SDK's own are E2B's.
        self._options = ApiParams(
            api_url=url,
            sandbox_url=sandbox_url or url,
            domain=home.domain_of(url),
            api_key=key,
            debug=False,
            request_timeout=timeout_s,
        )
        self._token = secrets.token_hex(8)
        self._made: list[str] = []
        self._may_have_made = False

    def _run(self, sandbox: Sandbox, command: str) -> str:
        return sandbox.commands.run(command, timeout=self._timeout_s).stdout.strip()

    def _create(self, show: Callable[[str], None]) -> Sandbox:
        deadline = time.monotonic() + self._timeout_s
        while True:
            before, self._may_have_made = self._may_have_made, True
            try:
                return Sandbox.create(timeout=self._lifetime_s, metadata={LABEL: self._token}, **self._options)
            except Exception as error:
                # Only a request that was sent and got no answer from Ramet can have left a sandbox.
                is_cut = isinstance(error, httpx.TransportError) and not isinstance(error, httpx.ConnectError)
                self._may_have_made = before or is_cut or getattr(error, "status_code", None) in (502, 504)
                if not _may_pass(error):
                    raise
                if time.monotonic() > deadline:
                    raise SmokeFailed(f"{self._url} started none within {self._timeout_s} s: {error}") from None
                show(f"waiting: {error}")
            time.sleep(RETRY_INTERVAL_S)

    def _check_state(self, sandbox: Sandbox, whose: str, text: str, count: int) -> None:
        _expect(f"The file of {whose}", sandbox.files.read(FILE), text)
        _expect(f"The count of the background process of {whose}", self._run(sandbox, COUNT), str(count))

    def _try_name(self, sandbox: Sandbox) -> None:
        """A client that has only https://api.DOMAIN and a key reaches a sandbox by a name of its own."""
        if not self._tries_names or self._url != f"https://api.{sandbox.sandbox_domain}":
            return
        address = httpx.URL(f"https://{sandbox.get_host(sandbox.connection_config.envd_port)}")
        if not _resolves(address.host):
            console.print(f"Warning: {address.host} does not resolve here. Clients need a wildcard record for it.")
            return
        with _step("Reach it by its own name"):
            options = self._options.copy()
            options["sandbox_url"] = str(address)
            named = Sandbox.connect(sandbox.sandbox_id, timeout=self._lifetime_s, **options)
            _expect("The sandbox's id", self._run(named, "echo $E2B_SANDBOX_ID"), sandbox.sandbox_id)

    def exercise(self) -> None:
        text = f"written by the smoke test {self._token}\n"
        with _step("Create a sandbox") as show:
            sandbox = self._create(show)
            self._made.append(sandbox.sandbox_id)
        with _step("Run a command"):
            _expect("The output", self._run(sandbox, "echo $((6 * 7)) $E2B_SANDBOX_ID"), f"42 {sandbox.sandbox_id}")
            process = sandbox.commands.run(COUNTER, background=True, timeout=self._lifetime_s)
            next(iter(process))
            process.disconnect()
        self._try_name(sandbox)
        with _step("Write and read a file"):
            sandbox.files.write(FILE, text)
            _expect("The file, to a command,", self._run(sandbox, f"cat {FILE}"), text.strip())
            self._check_state(sandbox, "the sandbox", text, 1)
        with _step("Fork"):
            (child,) = sandbox.fork(count=1, timeout=self._lifetime_s)
            if isinstance(child, Exception):
                raise child
            self._made.append(child.sandbox_id)
            self._check_state(child, "the fork", text, 2)
            child.files.write(FILE, "changed in the fork")
            _expect("The parent's file, once the fork has changed its own,", sandbox.files.read(FILE), text)
            child.kill()
        with _step("Pause"):
            sandbox.pause()
            _expect("The state", sandbox.get_info().state, SandboxState.PAUSED)
        with _step("Resume"):
            sandbox.connect(timeout=self._lifetime_s)
            self._check_state(sandbox, "the resumed sandbox", text, 2)

    def _labelled(self) -> list[str]:
        """Forks inherit the label. So this also finds those whose request got no answer."""
        pages = Sandbox.list(SandboxQuery(metadata={LABEL: self._token}), **self._options)
        return [each.sandbox_id for each in pages.next_items()]

    def clean_up(self) -> None:
        if not self._may_have_made:
            return None
        with _step("Clean up"):
            deadline = time.monotonic() + self._timeout_s
            while True:
                try:
                    for sandbox_id in {*self._made, *self._labelled()}:
                        Sandbox.kill(sandbox_id, **self._options)
                    return _expect("What is left", self._labelled(), [])
                except Exception as error:
                    if not _may_pass(error) or time.monotonic() > deadline:
                        raise SmokeFailed(f"{error} Kill those with the metadata {LABEL}={self._token}.") from None
                time.sleep(RETRY_INTERVAL_S)


def smoke(settings: Settings, timeout_s: int) -> None:
    api, sandbox_url = ApiClient(settings), os.environ.get("E2B_SANDBOX_URL") or None
    if sandbox_url:
        check_not_e2b(sandbox_url)
    if httpx.URL(api.url).host in LOOPBACK:
        os.environ.update(no_proxy="*", NO_PROXY="*")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    test = Smoke(api.url.rstrip("/"), api.key, sandbox_url, timeout_s)
    try:
        test.exercise()
    except BaseException as error:
        try:
            test.clean_up()
        except SmokeFailed as also:
            console.print(str(also))
        if isinstance(error, KeyboardInterrupt):
            raise SmokeFailed("The smoke test was interrupted.") from None
        raise
    test.clean_up()
    print(f"The smoke test passed at {api.url}.")

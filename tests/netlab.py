"""A small internet with no way out, made without root, for tests that send real packets.

    [host] HOST_ADDRESS ── veth ── [outside] INTERNET_ADDRESS, PRIVATE_ADDRESSES, METADATA_ADDRESSES, a resolver

    with NetLab() as lab:
        lab.run(["ip", "address"])                     # runs on the lab's host, and returns a CompletedProcess
        subprocess.Popen(lab.command(["ramet", "up"]))  # the same, for anything that takes an argument list

The host has its own loopback, so a client must run in the lab as well as its server. It shares files and process ids
with the caller, except that /etc/resolv.conf names the lab's resolver. Commands run as the lab's own root.

Every address of both sides answers on PORT with the name of its side, "host" or "outside": over TCP in HTTP, over UDP
bare. It does the same on TCP port 80, and echoes on ECHO_PORT. Both sides run a resolver, which gives INTERNET_ADDRESS
for every name but those that spell an address, such as 10-1-2-3.example, and RESOLVER_NAME.
"""

import contextlib
import functools
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PORT = 8099
ECHO_PORT = 443
INTERNET_NAME = "internet.example"
RESOLVER_NAME = "resolver.example"
"""Stands for HOST_ADDRESS or ROUTER_ADDRESS, by the side whose resolver answers."""
INTERNET_ADDRESS = "203.0.113.10"
HOST_ADDRESS = "198.51.100.2"
ROUTER_ADDRESS = "198.51.100.1"
PRIVATE_RESOLVER = "192.168.7.53"
LOOPBACK_RESOLVER = "127.0.0.53"
PRIVATE_ADDRESSES = ("10.1.2.3", "172.31.0.9", PRIVATE_RESOLVER, "100.100.100.200", "198.19.0.1", "240.0.0.9")
METADATA_ADDRESSES = ("169.254.169.254", "168.63.129.16", "192.0.0.192")
SPARE_ADDRESSES = ("192.0.2.7", "192.0.2.130")
"""More of the internet, for a test to move to the host."""

_IP_PKTINFO = 8
_REAL_RESOLVERS = Path("/run/systemd/resolve/resolv.conf")


def tool(name):
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def why_unavailable():
    """The reason to skip a test that gives guests a network in a lab, or None."""
    for name in ("ip", "mount", "nft", "nsenter", "slirp4netns", "unshare"):
        if tool(name) is None:
            return f"{name} is not installed"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "this user cannot open /dev/net/tun"
    trial = subprocess.run([tool("unshare"), "-Urnm", "true"], capture_output=True, text=True)
    return f"user namespaces are forbidden: {trial.stderr.strip()}" if trial.returncode else None


class NetLab:
    """The lab ends with the `with` block, or with the process that made it. Stop what you started in it yourself."""

    def __init__(self, resolver=LOOPBACK_RESOLVER):
        self._resolver = resolver

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            resolv_conf = Path(stack.enter_context(tempfile.TemporaryDirectory()), "resolv.conf")
            resolv_conf.write_text(f"nameserver {self._resolver}\n")
            self._host = stack.enter_context(_side([tool("unshare"), "-Urnm"], "host"))
            outside = stack.enter_context(_side(self.command([tool("unshare"), "-n"]), "outside"))
            self.run([tool("mount"), "--bind", resolv_conf, "/etc/resolv.conf"])
            self.run(
                [tool("ip"), "-batch", "-"],
                input=f"link add eth0 type veth peer name eth0 netns {outside.pid}\n"
                f"address add {HOST_ADDRESS}/24 dev eth0\nlink set eth0 up\nroute add default via {ROUTER_ADDRESS}\n",
            )
            served = (INTERNET_ADDRESS, *SPARE_ADDRESSES, *PRIVATE_ADDRESSES, *METADATA_ADDRESSES)
            self.run(
                [tool("nsenter"), f"--net=/proc/{outside.pid}/ns/net", tool("ip"), "-batch", "-"],
                input=f"address add {ROUTER_ADDRESS}/24 dev eth0\nlink set eth0 up\n"
                + "".join(f"address add {address}/32 dev eth0\n" for address in served),
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def command(self, arguments, cwd=None):
        """Wrap a command so that it runs on the lab's host, under the process id that the caller sees.

        Give the working directory here and not to Popen: entering a mount namespace resets it.
        """
        enter = [tool("nsenter"), f"--target={self._host.pid}", "--user", "--net", "--mount", "--preserve-credentials"]
        return [*enter, tool("env"), f"--chdir={cwd or Path.cwd()}", *map(str, arguments)]

    def run(self, arguments, *, cwd=None, check=True, **options):
        done = subprocess.run(self.command(arguments, cwd), capture_output=True, text=True, **options)
        if check and done.returncode != 0:
            raise RuntimeError(f"{arguments} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done


def in_lab(resolver=LOOPBACK_RESOLVER):
    """Decorate an async test so that a second pytest runs it on the host of a lab of its own."""

    def decorate(test):
        if os.environ.get("NETLAB_HOST") == str(Path("/proc/self/ns/net").readlink()):
            return test

        @functools.wraps(test)
        async def run_in_lab(**_):
            import pytest  # The lab's servers run this file too, and start faster without it.

            if reason := why_unavailable():
                pytest.skip(reason)
            name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)").partition("::")[2]
            inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin"]
            inner += ["-p", "pytest_timeout", "--timeout=300", f"{test.__code__.co_filename}::{name}"]
            with NetLab(resolver) as lab:
                host = lab.run(["readlink", "/proc/self/ns/net"]).stdout.strip()
                env = os.environ | {"NETLAB_HOST": host, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
                done = lab.run(inner, check=False, env=env)
            if done.returncode != 0 or "1 passed" not in done.stdout:
                pytest.fail(done.stdout + done.stderr, pytrace=False)

        return run_in_lab

    return decorate


@contextlib.contextmanager
def _side(prefix, name):
    command = [*prefix, sys.executable, "-I", __file__, name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise RuntimeError(f"The lab's {name} did not start.")
        yield process


def _serve(name):
    subprocess.run([tool("ip"), "link", "set", "lo", "up"], check=True)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1" if name == "host" else "0")
    if name == "host" and _REAL_RESOLVERS.exists():
        subprocess.run([tool("mount"), "--bind", "/dev/null", _REAL_RESOLVERS], check=True)
    resolve = functools.partial(_resolve, HOST_ADDRESS if name == "host" else ROUTER_ADDRESS)
    page = f"HTTP/1.0 200 OK\r\nContent-Length: {len(name)}\r\n\r\n{name}".encode()
    serve_tcp(socket.create_server(("", PORT)), lambda _: page)
    serve_tcp(socket.create_server(("", 80)), lambda _: page)
    serve_tcp(socket.create_server(("", ECHO_PORT)), lambda request: request, repeat=True)
    serve_udp(PORT, lambda _: name.encode())
    serve_tcp(socket.create_server(("", 53)), lambda query: _with_length(resolve(query[2:])))
    serve_udp(53, resolve)
    print("ready", flush=True)
    sys.stdin.read()


def serve_tcp(listener, answer, repeat=False):
    def converse(connection):
        with connection, contextlib.suppress(OSError):
            while request := connection.recv(65536):
                connection.sendall(answer(request))
                if not repeat:
                    return

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=converse, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def serve_udp(port, answer):
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
    server.bind(("", port))

    def loop():
        while True:
            # Handing the packet's own information back makes the answer come from the address that was asked.
            request, asked, _, client = server.recvmsg(65536, 64)
            with contextlib.suppress(OSError, ValueError):
                server.sendmsg([answer(request)], asked, 0, client)

    threading.Thread(target=loop, daemon=True).start()


def dns_query(protocol, domain=INTERNET_NAME):
    """The answer ends with the four bytes of the address."""
    name = b"".join(bytes([len(label)]) + label.encode() for label in domain.split("."))
    query = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + name + struct.pack("!BHH", 0, 1, 1)
    return _with_length(query) if protocol == "tcp" else query


def _resolve(own_address, query):
    question = query[12 : query.index(0, 12) + 5]
    wants_ipv4 = question[-4:-2] == b"\0\1"
    label = question[1 : 1 + question[0]].decode()
    address = label.replace("-", ".") if re.fullmatch(r"\d+(-\d+){3}", label) else INTERNET_ADDRESS
    if RESOLVER_NAME.startswith(f"{label}."):
        address = own_address
    record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address) if wants_ipv4 else b""
    return query[:2] + struct.pack("!5H", 0x8180, 1, wants_ipv4, 0, 0) + question + record


def _with_length(message):
    return struct.pack("!H", len(message)) + message


if __name__ == "__main__":
    _serve(sys.argv[1])

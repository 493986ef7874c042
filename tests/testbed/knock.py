"""Runs as root in a testbed VM. Makes it some neighbours, and prints which connections its firewall lets through."""

import ctypes
import os
import select
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

PORTS = (22, 4747, 4749, 8080, 9862)
# The name of the host's end of each link, and the first three bytes of the link's addresses.
NEIGHBOURS = {"client": ("lan0", "198.51.100"), "stranger": ("lan1", "203.0.113"), "guest": ("ramet0", "192.0.2")}
PATIENCE_S = 5


def ip(*lines, namespace=None):
    command = ["ip", *(["-netns", namespace] if namespace else []), "-batch", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@contextmanager
def acting_as(who):
    """A socket keeps the namespace and the owner that it was made with."""
    setns = ctypes.CDLL(None).setns
    with Path("/proc/self/ns/net").open() as home:
        if who in NEIGHBOURS:
            with Path("/run/netns", who).open() as namespace:
                assert setns(namespace.fileno(), 0) == 0
        os.seteuid(65534 if who == "nobody" else 0)
        yield
        os.seteuid(0)
        assert setns(home.fileno(), 0) == 0


def knock(who, address, port):
    with acting_as(who):
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    connection.connect_ex((address, port))
    return connection


def main():
    servers = [socket.create_server(("", port)) for port in PORTS if port != 22]
    for name, (link, net) in NEIGHBOURS.items():
        ip(
            f"netns add {name}",
            f"link add {link} up type veth peer eth0 netns {name}",
            f"addr add {net}.1/24 dev {link}",
        )
        ip("link set eth0 up", f"addr add {net}.2/24 dev eth0", f"route add default via {net}.1", namespace=name)
        with acting_as(name):
            servers.append(socket.create_server(("", 8080)))
    attempts = {}
    for port in PORTS:
        for name, (_, net) in NEIGHBOURS.items():
            attempts[f"{name} to host: {port}"] = knock(name, f"{net}.1", port)
        for user in ("root", "nobody"):
            attempts[f"{user} to loopback: {port}"] = knock(user, "127.0.0.1", port)
    for source, target in (("guest", "client"), ("client", "guest"), ("stranger", "client")):
        attempts[f"{source} to {target}: 8080"] = knock(source, f"{NEIGHBOURS[target][1]}.2", 8080)

    while attempts and (settled := select.select([], attempts.values(), [], PATIENCE_S)[1]):
        for name in [name for name, connection in attempts.items() if connection in settled]:
            if attempts.pop(name).getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0:
                print(name)
    for name, (link, _) in NEIGHBOURS.items():
        ip(f"link delete {link}", f"netns delete {name}")


main()

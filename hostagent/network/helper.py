"""The process that owns the namespaces: `python -m hostagent.network.helper SOCKET_FD NFT INTERFACE DNS_ADDRESS`.

It exists because a process with threads, as the agent is, cannot enter a user namespace. It ends when the agent's end
of the socket closes, and on any fault of its own: no guest may stay connected behind a firewall that nobody updates.
"""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network
from queue import SimpleQueue

from hostagent.network import namespaces, requirements
from hostagent.network.firewall import Firewall
from hostagent.network.host_addresses import follow_host_addresses
from hostagent.network.messages import HUB, MAX_BYTES, Reply, Request
from hostagent.network.wiring import Wiring
from ramet.errors import explain

# Not 19: a background thread holds the GIL and the kernel's routing lock at times, and urgent work waits for both.
_BACKGROUND_NICENESS = 10


def main(socket_fd: str, nft: str, uplink_interface: str, dns_address: str) -> None:
    agent = socket.socket(fileno=int(socket_fd))
    try:
        wiring = _build_hub(Firewall(nft, uplink_interface, dns_address))
    except Exception as error:
        agent.send(_failure(HUB, error))
        return
    agent.send(Reply(HUB).encode())
    _serve(agent, wiring)


def _build_hub(firewall: Firewall) -> Wiring:
    changes: SimpleQueue[frozenset[IPv4Network]] = SimpleQueue()

    def watch_host() -> None:
        for addresses in follow_host_addresses():
            changes.put(addresses)

    def update_hub() -> None:
        while True:
            firewall.refuse_host(changes.get())

    try:
        namespaces.enter_new_user_namespace()
        # A thread keeps the network namespace that it was started in, and there is no way back into the host's.
        threading.Thread(target=_or_die, args=(watch_host,), daemon=True).start()
        namespaces.enter_new_network_namespace()
    except OSError as error:
        raise requirements.namespaces_forbidden(error) from error
    wiring = Wiring(firewall)
    firewall.refuse_host(changes.get())
    threading.Thread(target=_or_die, args=(update_hub,), daemon=True).start()
    return wiring


def _serve(agent: socket.socket, wiring: Wiring) -> None:
    def add(index: int) -> None:
        try:
            tap_fd = wiring.add_slot(index)
        except Exception as error:
            agent.send(_failure(index, error))
            return
        socket.send_fds(agent, [Reply(index).encode()], [tap_fd])
        os.close(tap_fd)

    # On Linux niceness belongs to a thread, and without privileges it cannot be taken back: hence separate pools.
    # Deleting a link mostly waits for the kernel, so several threads do it.
    workers = {
        "add": (ThreadPoolExecutor(2), add),
        "add_in_background": (ThreadPoolExecutor(1, initializer=_be_nice), add),
        "unplug": (ThreadPoolExecutor(4, initializer=_be_nice), wiring.unplug_slot),
    }
    while packet := agent.recv(MAX_BYTES):
        request = Request.decode(packet)
        pool, work = workers[request.action]
        pool.submit(_or_die, work, request.index)


def _be_nice() -> None:
    os.nice(_BACKGROUND_NICENESS)


def _failure(index: int, error: Exception) -> bytes:
    explained = explain(error)
    return Reply(index, explained.code, str(explained)).encode()


def _or_die(work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except BaseException:
        try:
            traceback.print_exc()
        finally:  # Printing fails when the agent, which reads it, is gone.
            os._exit(1)


if __name__ == "__main__":
    _or_die(main, *sys.argv[1:])
    os._exit(0)  # A normal exit would first work through the pools' queues.

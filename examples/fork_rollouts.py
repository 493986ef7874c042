"""Prepare a sandbox once, fork it into 16 rollouts, and have each do work of its own.

This uses only the official `e2b` package. With `ramet up` running:

    eval "$(ramet env)"
    python examples/fork_rollouts.py
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import Sandbox

ROLLOUTS = 16
SPAN = 50_000

# The environment's server. Its primes and its secret exist only in its memory.
SERVER = f"""
import bisect, secrets, socket

sieve = bytearray([0, 0]) + bytearray([1]) * ({ROLLOUTS * SPAN} - 2)
for n in range(2, int(len(sieve) ** 0.5) + 1):
    if sieve[n]:
        sieve[n * n :: n] = bytes(len(range(n * n, len(sieve), n)))
primes = [n for n, is_prime in enumerate(sieve) if is_prime]
secret, asked = secrets.token_hex(4), 0

listener = socket.create_server(("127.0.0.1", 8000))
print("ready", flush=True)
while True:
    client, _ = listener.accept()
    with client:
        low, high = map(int, client.recv(100).split())
        asked += 1
        count = bisect.bisect_left(primes, high) - bisect.bisect_left(primes, low)
        client.sendall(f"{{count}} {{secret}} {{asked}}".encode())
"""
CLIENT = 'exec 3<>/dev/tcp/127.0.0.1/8000; echo "$1 $2" >&3; cat <&3'


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.2f} s")


def ask(sandbox: Sandbox, low: int, high: int) -> list[str]:
    """Returns the number of primes in the range, the server's secret, and how often it has been asked."""
    return sandbox.commands.run(f"bash ask.sh {low} {high} | tee -a answers.txt").stdout.split()


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('E2B_API_URL is not set, so the SDK would call E2B\'s cloud. Run: eval "$(ramet env)"')
    with ExitStack() as sandboxes:
        with timed("Created a sandbox"):
            parent = sandboxes.enter_context(Sandbox.create())
        with timed("Wrote its files and started its server"):
            parent.files.write_files([{"path": "server.py", "data": SERVER}, {"path": "ask.sh", "data": CLIENT}])
            server = parent.commands.run("python3 server.py", background=True, timeout=0)
            next(iter(server))
            server.disconnect()
        total, secret, _ = ask(parent, 0, ROLLOUTS * SPAN)

        with timed(f"Forked it into {ROLLOUTS}"):
            results = parent.fork(count=ROLLOUTS)
        children = [sandboxes.enter_context(child) for child in results if isinstance(child, Sandbox)]
        if len(children) < ROLLOUTS:
            sys.exit(f"Some forks failed: {[str(error) for error in results if isinstance(error, Exception)]}")
        with timed(f"Ran {ROLLOUTS} rollouts"), ThreadPoolExecutor(ROLLOUTS) as pool:
            answers = list(pool.map(lambda n: ask(children[n], n * SPAN, (n + 1) * SPAN), range(ROLLOUTS)))

        print(f"\n{'sandbox':<22}{'range':>16}{'primes':>8}{'secret':>10}{'requests seen':>15}")
        for n, (child, (count, seen, asked)) in enumerate(zip(children, answers, strict=True)):
            print(f"{child.sandbox_id:<22}{f'{n * SPAN}-{(n + 1) * SPAN}':>16}{count:>8}{seen:>10}{asked:>15}")
        # Each server has seen the parent's request and its own, and none of its siblings'.
        if sum(int(answer[0]) for answer in answers) != int(total) or any(a[1:] != [secret, "2"] for a in answers):
            sys.exit("The rollouts do not agree with their parent.")
        print(f"\nAll had the parent's memory (secret {secret}), and their counts add up to its {total}.")
        with timed(f"Killed all {ROLLOUTS + 1}"):
            sandboxes.close()


if __name__ == "__main__":
    main()

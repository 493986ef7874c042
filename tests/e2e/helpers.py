from contextlib import closing

from e2b import Sandbox

from ramet.client import Ramet


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def fork(parent, count=1):
    children = parent.fork(count=count)
    assert [type(child) for child in children] == [Sandbox] * count, children
    return children


def start_counter(sandbox):
    """A process whose count exists only in its memory."""
    script = "mkfifo ask answer; n=0; echo; while read <ask; do echo $((++n)) >answer; done"
    process = sandbox.commands.run(script, background=True, timeout=0)
    next(iter(process))
    process.disconnect()
    return process.pid


def count(sandbox):
    return int(out(sandbox, "echo >ask; read n <answer; echo $n"))


def listed(**options):
    return [info.sandbox_id for info in Sandbox.list(**options).next_items()]


def denied(sandbox):
    with closing(Ramet()) as client:
        return {event.detail["destination"] for event in client.events(sandbox=sandbox, kinds=["connection_denied"])}

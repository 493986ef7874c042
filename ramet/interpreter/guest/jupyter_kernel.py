"""Any other language, by way of a Jupyter kernel that the template has installed. With no arguments, it lists them."""

# mypy: disable-error-code="import-not-found"

import json
import os
import queue
import signal
import sys
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import start_new_kernel

from .channel import Channel

START_TIMEOUT_S = 120


def _relay(channel: Channel, kind: str, content: dict[str, Any]) -> None:
    if kind == "stream":
        print(content["text"], end="", file=sys.stderr if content["name"] == "stderr" else sys.stdout, flush=True)
    elif kind in ("execute_result", "display_data"):
        channel.result(content["data"], is_main=kind == "execute_result")
    elif kind == "error":
        channel.send("error", name=content["ename"], value=content["evalue"], traceback="\n".join(content["traceback"]))


def serve(name: str, channel: Channel) -> None:
    # With JPY_PARENT_PID, which this sets, a kernel ends when we do.
    manager, client = start_new_kernel(START_TIMEOUT_S, name)
    interrupts = list[int]()
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    for count, request in enumerate(channel.requests(), 1):
        if request["lasting"]:
            print("This kernel began before the sandbox's envs were set. Restart it to see them.", file=sys.stderr)
        interrupts.clear()
        channel.send("number_of_executions", execution_count=count)
        asked = client.execute(request["code"], allow_stdin=False, stop_on_error=False)
        while True:
            if interrupts:
                interrupts.clear()
                manager.interrupt_kernel()
            try:
                message = client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if not manager.is_alive():
                    os._exit(1)
                continue
            if message["parent_header"].get("msg_id") == asked:
                if message["content"].get("execution_state") == "idle":
                    break
                _relay(channel, message["msg_type"], message["content"])
        channel.send("done")


def main() -> None:
    if len(sys.argv) > 1:
        serve(sys.argv[1], Channel(int(sys.argv[2])))
    else:
        specs = KernelSpecManager().get_all_specs()
        languages = {found["spec"]["language"].lower(): name for name, found in specs.items()}
        print(json.dumps(languages | {name: name for name in specs}))


if __name__ == "__main__":
    main()

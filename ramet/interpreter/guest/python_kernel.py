"""The Python kernel: an IPython shell whose results go to the server."""

# mypy: disable-error-code="import-not-found,import-untyped,misc"

import io
import json
import os
import random
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .channel import CHART, DATA, Channel

channel = Channel(int(sys.argv.pop()))


def _is_a(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def _further_formats(value: Any) -> dict[str, Any]:
    if type(value) is str:
        return {"text/plain": value}  # Without quotes, as E2B gives it.
    if type(value) in (dict, list):
        return {"application/json": json.loads(json.dumps(value))}
    if _is_a(value, "pandas", "DataFrame"):
        return {DATA: {str(name): cells for name, cells in value.to_dict(orient="list").items()}}
    if _is_a(value, "matplotlib.figure", "Figure"):
        from .charts import describe_figure

        return {CHART: describe_figure(value)}
    return {}


class Formatter(DisplayFormatter):
    def format(self, obj: object, include: object = None, exclude: object = None) -> tuple[dict[str, Any], Any]:
        bundle, metadata = super().format(obj, include, exclude)
        with suppress(Exception):  # These are extras. What cannot be put in such a form is shown in the others.
            bundle |= _further_formats(obj) if bundle else {}
        return bundle, metadata


class MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        channel.result(format_dict, is_main=True)


class Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        channel.result(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    shown_traceback = ""
    # `!command` writes straight to our output, where a terminal in between would add carriage returns.
    system = InteractiveShell.system_raw

    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def enable_gui(self, gui: object = None) -> None:
        pass

    def _showtraceback(self, etype: object, evalue: object, stb: list[str]) -> None:
        self.shown_traceback = self.InteractiveTB.stb2text(stb)


@contextmanager
def _passing(envs: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in envs}
    os.environ.update(envs)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


class Kernel:
    def __init__(self) -> None:
        config = Config({"HistoryManager": {"enabled": False}})
        self._shell = Shell.instance(
            config=config, displayhook_class=MainResult, display_pub_class=Publisher, colors="nocolor", xmode="Plain"
        )
        self._is_running = False
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        # The server sends another if this one comes at a bad time.
        if self._is_running and not channel.is_sending:
            raise KeyboardInterrupt

    def warm_up(self) -> None:
        """Load what most code needs, once for all the sandboxes of a template."""
        self._shell.run_cell("pass", silent=True)
        with suppress(ImportError):
            import pandas  # noqa: F401
        with suppress(ImportError):
            from matplotlib.figure import Figure  # noqa: I001
            import matplotlib.pyplot  # noqa: F401

            figure = Figure()
            figure.subplots().plot([0, 1])
            figure.savefig(io.BytesIO(), format="png")

    def _run(self, code: str) -> BaseException | None:
        try:
            self._is_running = True
            outcome = self._shell.run_cell(code, store_history=True)
            self._is_running = False
        except KeyboardInterrupt as interrupt:
            self._is_running = False
            return interrupt
        error: BaseException | None = outcome.error_before_exec or outcome.error_in_exec
        return error

    def serve(self) -> None:
        for number, request in enumerate(channel.requests()):
            if number == 0:
                # Else every sandbox of the template would draw the same numbers.
                random.seed()
                if "numpy.random" in sys.modules:
                    sys.modules["numpy.random"].seed()
            os.environ.update(request["lasting"])
            self._shell.shown_traceback = ""
            channel.send("number_of_executions", execution_count=self._shell.execution_count)
            with _passing(request["passing"]):
                error = self._run(request["code"])
            if error is not None:
                value = "<it cannot be shown>"
                with suppress(Exception):
                    value = str(error)
                channel.send("error", name=type(error).__name__, value=value, traceback=self._shell.shown_traceback)
            channel.send("done")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=False, errors="backslashreplace")
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    kernel = Kernel()
    if os.environ.pop("RAMET_WARM_UP", None):
        kernel.warm_up()
    sys.path.insert(0, "")
    kernel.serve()


if __name__ == "__main__":
    main()

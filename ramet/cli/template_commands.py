"""What the commands of `ramet templates` do and print."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from ramet import interpreter
from ramet.cli import docker_logins, image_list
from ramet.cli.api_client import ApiClient
from ramet.cli.image_list import Line
from ramet.cli.importing import POLL_INTERVAL_S, Importer, Result
from ramet.cli.output import print_table
from ramet.errors import InvalidRequest, RametError
from ramet.image_names import ImageName
from ramet.import_wire import IMPORTS_PATH, Import
from ramet.plain_text import visible
from ramet.progress import console, step

if TYPE_CHECKING:
    from e2b import TemplateClass

INTERRUPTED = 130


def _with_logins(options: Import, lines: list[Line], docker_config: Path | None) -> Import:
    registries = {line.source.registry for line in lines if isinstance(line.source, ImageName)}
    return options.model_copy(update={"logins": docker_logins.read(docker_config, registries) if docker_config else {}})


def _report(result: Result, as_json: bool) -> str:
    image, found = result.line.text, result.imported
    if as_json:
        return json.dumps({"image": image} | found.model_dump(exclude={"held_up"}))
    details = [" ".join(found.error.split())] if found.error else [found.name or "", found.pinned or ""]
    return "\t".join([found.status, image, *details]).rstrip()


def import_list(api: ApiClient, lines: list[Line], options: Import, docker_config: Path | None, as_json: bool) -> int:
    """Returns the exit status."""
    options, counts = _with_logins(options, lines, docker_config), Counter[str]()
    # While progress is shown, what is printed goes above it, to the terminal. A pipe must still get its results.
    pipe = None if sys.stdout.isatty() else sys.stdout
    try:
        with step(f"Importing {len(lines)} images") as show:
            for result in Importer(api, options, show).run(lines):
                counts[result.imported.status] += 1
                print(_report(result, as_json), file=pipe, flush=True)
    except KeyboardInterrupt:
        console.print(
            "Ramet goes on with what is queued. Run this again to queue any others and see the results, "
            "or stop it with `ramet templates cancel`."
        )
        return INTERRUPTED
    again = " Run this again to retry those." if counts["error"] else ""
    console.print(f"{counts['ready']} ready, {counts['error']} failed.{again}")
    return 1 if counts["error"] else 0


def add(api: ApiClient, source: str, name: str | None, options: Import, docker_config: Path | None) -> None:
    line = image_list.line_of(source, name, Path())
    importer = Importer(api, _with_logins(options, [line], docker_config), console.print)
    [result], offset = importer.submit([line]), 0
    log = f"/templates/{result.imported.template_id}/builds/{result.imported.build_id}/status"
    while not result.is_final:
        time.sleep(POLL_INTERVAL_S)
        [result] = importer.poll([result])
        while entries := api.call("GET", log, params={"logsOffset": offset, "level": "info"}).json()["logEntries"]:
            offset += len(entries)
            console.print("\n".join(entry["message"] for entry in entries))
    if result.imported.error:
        raise RametError(result.imported.error)
    print(_report(result, as_json=False))


def _build(api: ApiClient, recipe: "TemplateClass", name: str, **options: Any) -> None:
    from e2b import Template  # It is slow to import.
    from e2b.exceptions import BuildException, SandboxException, ServiceBusyException

    def log(entry: Any) -> None:
        console.print("\n".join(map(visible, entry.message.splitlines())))

    try:
        built = Template.build(recipe, name, on_build_logs=log, api_url=api.url, api_key=api.key, **options)
    except (BuildException, SandboxException, ServiceBusyException, httpx.HTTPError, ValueError) as error:
        raise RametError(str(error)) from None
    print(f"ready\t{name}\t{built.template_id}")


def build(api: ApiClient, name: str, context: Path, dockerfile: Path, **options: Any) -> None:
    from e2b import Template

    if not dockerfile.is_file():
        raise InvalidRequest(f"There is no {dockerfile}. Name the Dockerfile with --file.")
    api.call("GET", "/default-templates")
    text = dockerfile.read_text(encoding="utf-8-sig", errors="replace")
    try:
        recipe = Template(file_context_path=context.absolute()).from_dockerfile(text)
    except Exception as error:  # The SDK's parser raises several kinds.
        raise InvalidRequest(f"{dockerfile}: {error}") from None
    _build(api, recipe, name, **{option: value for option, value in options.items() if value})


def build_interpreter(api: ApiClient, wheels: Path | None, *, science: bool) -> None:
    api.call("GET", "/default-templates")  # A wrong address or key should be named before the downloads.
    with interpreter.template(wheels, science=science) as recipe:
        for name in interpreter.NAMES:
            _build(api, recipe, name, cpu_count=interpreter.CPU_COUNT, memory_mb=interpreter.MEMORY_MB)


def cancel(api: ApiClient) -> None:
    console.print(f"Cancelled {api.call('DELETE', IMPORTS_PATH).json()['count']} imports.")


def _all_templates(api: ApiClient) -> Iterator[dict[str, Any]]:
    yield from api.call("GET", "/default-templates").json()
    page = {"limit": "200"}
    while True:
        answer = api.call("GET", "/v2/templates", params=page)
        yield from answer.json()
        if "x-next-token" not in answer.headers:
            return
        page["nextToken"] = answer.headers["x-next-token"]


def list_templates(api: ApiClient, as_json: bool) -> None:
    if as_json:
        for template in _all_templates(api):
            print(json.dumps(template))
        return
    rows = [["NAME", "ID", "STATUS", "CPUS", "MEMORY_MB", "IMAGE"]]
    for template in _all_templates(api):
        columns = (
            template.get(key, "") for key in ("templateID", "buildStatus", "cpuCount", "memoryMB", "description")
        )
        rows.append([",".join(template["aliases"]) or "-", *map(str, columns)])
    print_table(rows)

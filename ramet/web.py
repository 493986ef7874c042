"""What both services' HTTP APIs have in common: errors in the shape that E2B's SDKs parse, and bounded bodies."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ramet.errors import Busy, InvalidRequest, NotFound, OverLimit, RametError, explain
from ramet.tasks import log_failure
from ramet.telemetry.context import note_error
from ramet.wire import Failure


def failure(error: RametError, status: int | None = None) -> Failure:
    return Failure(code=status or error.status, message=error.tagged, error_code=error.code, blame=error.blame)


def error_response(error: RametError, status: int | None = None) -> JSONResponse:
    note_error(error)
    # The SDK repeats any request that gets a 429 or a 503, unless told not to. A refusal should be quick.
    retry = "true" if isinstance(error, Busy) else "false"
    body = failure(error, status)
    wait = {"Retry-After": str(error.retry_after_s)} if error.retry_after_s else {}
    return JSONResponse(body.model_dump(), body.code, headers={"Should-Retry": retry} | wait)


async def answering_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """For an application that passes a request on. Its error becomes the response."""
    started = False

    async def send_on(message: Message) -> None:
        nonlocal started
        started = True
        await send(message)

    try:
        await app(scope, receive, send_on)
    except RametError as error:
        # Never a 502, from which the SDK would conclude that the sandbox is gone. A response that has begun is
        # left unfinished, which cuts the client's connection.
        if not started:
            await error_response(error)(scope, receive, send)


def invalid(problems: list[ErrorDetails]) -> InvalidRequest:
    """Name each field that is wrong. Values are left out, as they may be secrets."""
    sentences = []
    for problem in problems[:10]:
        field = ".".join(str(part) for part in problem["loc"] if part not in ("body", "query", "[key]"))
        if problem["type"] == "json_invalid":
            sentences.append(f"The body is not valid JSON: {problem.get('ctx', {}).get('error')}.")
        elif problem["type"] == "extra_forbidden":
            sentences.append(f"Ramet does not support the option {field}.")
        else:
            sentences.append(f"{field or 'The body'}: {problem['msg'].removeprefix('Value error, ')}.")
    return InvalidRequest(" ".join(sentences).encode(errors="replace").decode())


class _Guard:
    """Bounds request bodies, and answers whatever a route raises."""

    def __init__(self, app: ASGIApp, max_body_bytes: int, setting: str) -> None:
        self._app = app
        self._max_body_bytes = max_body_bytes
        self._refusal = f"The request body is over {max_body_bytes} bytes{f' ({setting})' if setting else ''}."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, has_begun = 0, False

        async def send_on(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        async def bounded_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_body_bytes:
                raise HTTPException(413, self._refusal)
            return message

        try:
            await self._app(scope, bounded_receive, send_on)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = explain(raised)
            if error.status == 500:
                log_failure("request", raised, path=scope.get("path"))
            if not has_begun:  # One that is left unfinished cuts the client's connection.
                await error_response(error)(scope, receive, send)


def new_app(title: str, max_body_bytes: int, setting: str = "") -> FastAPI:
    app = FastAPI(title=title, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(_Guard, max_body_bytes=max_body_bytes, setting=setting)

    @app.exception_handler(RequestValidationError)
    async def on_invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(invalid(list(error.errors())))

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> JSONResponse:
        if error.status_code in (404, 405):
            message = f"Ramet has no route {request.method} {request.url.path}."
            return error_response(NotFound(message), error.status_code)
        return error_response(
            (OverLimit if error.status_code == 413 else InvalidRequest)(error.detail), error.status_code
        )

    return app

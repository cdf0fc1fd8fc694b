"""Errors, in the shape that OpenAI's clients read."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from stemloop.errors import InputError, StemloopError, first_line
from stemloop.records import Json
from stemloop.utils.files import to_json

log = logging.getLogger("stemloop")

TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
UNKNOWN_FIELD = ("extra_forbidden", "unexpected_keyword_argument")  # of a model; of a dataclass


class Answer(JSONResponse):
    def render(self, content: Any) -> bytes:
        return as_bytes(content)


def as_bytes(content: Any) -> bytes:
    """A lone surrogate, which a request may hold, is written as its JSON escape."""
    return to_json(content).encode("utf-8", "backslashreplace")


class Problem(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> Json:
        kind = TYPES.get(self.status, "invalid_request_error")
        fields = {"message": str(self)[:2000], "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def response(self) -> Answer:
        extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return Answer(self.body, self.status, extra.get(self.status))


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    if isinstance(error, HTTPException):
        return Problem(error.status_code, str(error.detail))
    if isinstance(error, InputError):
        return Problem(400, str(error))
    log.error("a request failed: %s: %s", type(error).__name__, first_line(error))
    known = isinstance(error, StemloopError)
    return Problem(500, str(error) if known else "the server failed; its log has the cause")


def _invalid(error: Json) -> Problem:
    param = ".".join(str(part) for part in error["loc"][1:] if "[" not in str(part))
    if error["type"] == "json_invalid":
        return Problem(400, f"the body is not valid JSON: {error['ctx']['error']}")
    if not param and error["type"] != "value_error":
        return Problem(400, "the body must be a JSON object, sent as application/json")
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    cause = "is not supported" if error["type"] in UNKNOWN_FIELD else cause
    return Problem(400, f"{param}: {cause}" if param else cause, param=param or None)


def explain_errors(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Answer:
        response = problem_of(error).response()
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    for kind in (Problem, RequestValidationError, HTTPException, StemloopError, Exception):
        app.add_exception_handler(kind, handle)

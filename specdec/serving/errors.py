"""Errors in OpenAI's form."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(SpecdecError):
    """Any other SpecdecError has the status 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def error_body(error: BaseException) -> dict[str, Any]:
    """A bug's own words go to the log, and not to the client."""
    if not isinstance(error, SpecdecError):
        log.error("A request failed.", exc_info=error)
        error = Refusal(500, "The server failed. Its log has the cause.")
    status, param = (error.status, error.param) if isinstance(error, Refusal) else (400, None)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": param, "code": status}}


def error_response(error: BaseException) -> JSONResponse:
    body = error_body(error)
    return JSONResponse(body, body["error"]["code"])

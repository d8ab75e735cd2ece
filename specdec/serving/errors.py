"""Errors in OpenAI's form."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from specdec.chat.encoding import PromptTooLong
from specdec.errors import SpecdecError
from specdec.serving.privacy import without_folders

log = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(SpecdecError):
    """Any other SpecdecError has the status 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def error_body(error: BaseException, model: str = "") -> dict[str, Any]:
    """A bug's own words go to the log, and not to the client. Nor does the folder of `model`."""
    if not isinstance(error, SpecdecError):
        log.error("A request failed.", exc_info=error)
        error = Refusal(500, "The server failed. Its log has the cause.")
    status = _status(error)
    if isinstance(error, Refusal):
        message, param = str(error), error.param
    else:  # the library's words are meant for the owner
        message, param = without_folders(str(error), model), None
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    fields = {"message": message, "type": kind, "param": param, "code": status}
    if isinstance(error, PromptTooLong):  # agents look for this code, or for these words
        fields["code"] = "context_length_exceeded"
        fields["message"] = (
            f"This model's maximum context length is {error.context_length} tokens, answer "
            f"included, but the prompt has {error.size}. Shorten it."
        )
    return {"error": fields}


def error_response(error: BaseException, model: str = "") -> JSONResponse:
    return JSONResponse(error_body(error, model), _status(error))


def _status(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 400 if isinstance(error, SpecdecError) else 500

"""Errors in the shape that OpenAI's clients read."""

from pydantic import BaseModel
from starlette.responses import Response


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class RequestError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    def body(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # A client's own text, which a message may quote, need not be valid Unicode.
        message, param = (
            e and e.encode(errors="replace").decode() for e in (self.message, self.param)
        )
        detail = ErrorDetail(message=message or "", type=kind, param=param, code=self.code)
        return ErrorBody(error=detail).model_dump_json()

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        return Response(self.body(), self.status, headers, "application/json")


class Unavailable(RequestError):
    """This replica cannot answer now, and another one may."""

    def __init__(self, message: str) -> None:
        super().__init__(503, "model_unavailable", message)


class RevisionFailed(RequestError):
    """The revision's own files have failed a request before it could reach Triton."""


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(400, "invalid_value", message, param)

"""Answers in JSON, and errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import orjson
from aiohttp import web

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Ends a request. The code is one of a fixed few, so it can label a metric."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> web.Response:
        return json_response(self.to_dict(), self.status, self.headers)


def try_later(status: int, code: str, message: str, seconds: int = 5) -> ApiError:
    return ApiError(status, code, message, headers={"Retry-After": str(seconds)})


def json_response(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(data), status=status, headers=headers, content_type="application/json")

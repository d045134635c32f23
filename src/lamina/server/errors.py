"""Errors in OpenAI's shape, with its status codes."""

import logging
import traceback
from typing import Any

from lamina.errors import LaminaError, RankError

ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}

_logger = logging.getLogger("lamina")


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """A fault of the server's is logged, but without its message, which might quote a prompt."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RankError):
            return cls("the server has lost one of its processes, and is stopping; try again later", status=503)
        if isinstance(error, LaminaError):
            return cls(str(error))
        frames = traceback.extract_tb(error.__traceback__)
        places = ", ".join(f"{frame.filename}:{frame.lineno}" for frame in frames[-3:])
        _logger.error("a request failed with %s at %s", type(error).__name__, places)
        return cls(f"the server failed with {type(error).__name__}; its log says where", status=500)

    @property
    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

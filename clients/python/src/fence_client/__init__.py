"""Run an agent's tool calls in fence sessions, and assert on what they did."""

from ._async import AsyncCall, AsyncClient, AsyncSession
from ._errors import FenceError, PolicyViolation, Unreachable
from ._model import Chunk, Conclusion, Event, Grant, Result, Summary, Uploaded
from ._requests import CallOptions, GrantOptions, SessionOptions
from ._sync import Call, Client, Session

__all__ = [
    "AsyncCall",
    "AsyncClient",
    "AsyncSession",
    "Call",
    "CallOptions",
    "Chunk",
    "Client",
    "Conclusion",
    "Event",
    "FenceError",
    "Grant",
    "GrantOptions",
    "PolicyViolation",
    "Result",
    "Session",
    "SessionOptions",
    "Summary",
    "Unreachable",
    "Uploaded",
]

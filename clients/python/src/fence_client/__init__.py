"""Run an agent's tool calls in fence sessions, and assert on what they did."""

from ._async import AsyncCall, AsyncClient, AsyncSession
from ._errors import FenceError, PolicyViolation, Unreachable
from ._model import Chunk, Conclusion, Event, Result, Summary, Uploaded
from ._requests import CallOptions, SessionOptions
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
    "PolicyViolation",
    "Result",
    "Session",
    "SessionOptions",
    "Summary",
    "Unreachable",
    "Uploaded",
]

"""The API's requests and how to read their answers, apart from any way of sending them."""

import json
import math
import os
import time
import warnings
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypedDict, TypeVar
from urllib.parse import quote

import httpx

from ._address import StrPath
from ._errors import FenceError
from ._model import Chunk, Event, Grant, Json, Result, Summary, Uploaded

T = TypeVar("T")
Command = str | Sequence[str]

MAX_INLINE_INPUT = 4 << 20
"""A larger input is streamed."""
RESTART_SECONDS = 60
"""How long a background call's reader waits for a daemon to come back."""
RETRY_SECONDS = 0.1
WAIT_SECONDS = 30


class SessionOptions(TypedDict, total=False):
    policy: StrPath | None
    """A policy's name, or a file here."""
    policy_text: str | None
    name: str | None
    workdir: StrPath | None
    home: StrPath | None
    user: str | None
    mode: Literal["audit", "enforce", "kill"] | None
    env: Mapping[str, str]
    labels: Mapping[str, str]
    allow_read: Sequence[str]
    allow_write: Sequence[str]
    allow_connect: Sequence[str]
    allow_listen: Sequence[str]
    allow_http: Sequence[str]
    secrets: Sequence[str]
    """Each as `NAME@HOST:PORT`, for a variable of `env`."""
    timeout: float | None
    """In seconds."""
    ephemeral: bool


class CallOptions(TypedDict, total=False):
    stdin: str | bytes | None
    cwd: StrPath | None
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | None
    """In seconds."""
    max_output: int | None
    shell: str | None
    """Run the command in the lasting shell of this name."""
    agent: bool


class GrantOptions(TypedDict, total=False):
    connect: str | Sequence[str]
    listen: str | Sequence[str]
    read: str | Sequence[str]
    write: str | Sequence[str]
    http: str | Sequence[str]
    duration: float | None
    """In seconds."""


class Filter(TypedDict, total=False):
    kind: str
    verdict: Literal["allow", "quiet", "violation"]
    rule: str
    call: int
    command: int
    after: int


@dataclass
class Ask(Generic[T]):
    method: str
    path: str
    read: Callable[[httpx.Response], T]
    params: Mapping[str, Any] = field(default_factory=dict)
    json: Json | None = None

    def build(self, http: httpx.Client | httpx.AsyncClient, content: Any = None) -> httpx.Request:
        params = _given(self.params)
        return http.build_request(
            self.method, self.path, params=params, json=self.json, content=content
        )


def _given(options: Mapping[str, Any]) -> Json:
    """Without what is `None`, and as JSON can hold it."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return dict(value) if isinstance(value, Mapping) else value

    return {key: plain(value) for key, value in options.items() if value is not None}


def _body(options: Mapping[str, Any]) -> Json:
    body = _given(options)
    if "timeout" in body:
        body["timeout"] = _duration(body["timeout"])
    return body


def _duration(seconds: float) -> str:
    return f"{math.ceil(max(seconds, 0) * 1000)}ms"


def _summary(answer: httpx.Response) -> Summary:
    return Summary.parse(answer.json())


def _grant(answer: httpx.Response) -> Grant:
    return Grant.parse(answer.json())


def _state(answer: httpx.Response) -> Result | None:
    state = answer.json()
    return Result.of(state) if state["state"] == "ended" else None


def _uploaded(answer: httpx.Response) -> Uploaded:
    raw = answer.json()
    # Few callers look at the answer, and a notice may say that the file was not kept.
    for notice in raw["notices"]:
        warnings.warn(f"fence: {notice}", stacklevel=4)
    return Uploaded.parse(raw, violations=[Event.parse(event) for event in raw["violations"]])


def _nothing(_: httpx.Response) -> None:
    return None


def create(options: SessionOptions, is_local: bool) -> Ask[Summary]:
    body = _body(options)
    policy = options.get("policy")
    if isinstance(policy, os.PathLike) or (policy and ("/" in policy or policy.endswith(".toml"))):
        file = Path(policy).absolute()
        body |= {"policy": file.stem, "policy_text": file.read_text(encoding="utf-8-sig")}
        body["policy_files"] = [str(file)] if is_local else []
    if is_local:
        body |= {key: os.path.abspath(body[key]) for key in ("workdir", "home") if key in body}
    return Ask("POST", "/v1/sessions", _summary, json=body)


def input_of(options: CallOptions) -> bytes:
    stdin = options.get("stdin") or b""
    return stdin.encode() if isinstance(stdin, str) else stdin


def _call(command: Command, options: CallOptions) -> Json:
    body = _body(options) | {"encoding": "base64", "plain_stderr": True}
    body["stdin"] = b64encode(input_of(options)).decode() or None
    if "shell" not in body:
        body["argv"] = ["sh", "-c", command] if isinstance(command, str) else list(command)
    elif isinstance(command, str):
        body["line"] = command
    else:
        raise TypeError("a lasting shell takes its command as one string")
    return body


class Routes:
    """Those of one session."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.base = f"/v1/sessions/{quote(key, safe='')}"

    def show(self) -> Ask[Summary]:
        return Ask("GET", self.base, _summary)

    def stop(self) -> Ask[Summary]:
        return Ask("DELETE", self.base, _summary)

    def discard(self) -> Ask[None]:
        return Ask("POST", f"{self.base}/discard", _nothing)

    def grant(self, options: GrantOptions, **flags: bool) -> Ask[Grant]:
        body = _given({**options, **flags})
        if "duration" in body:
            body["for"] = _duration(body.pop("duration"))
        return Ask("POST", f"{self.base}/grants", _grant, json=body)

    def withdraw(self, grant: int) -> Ask[Grant]:
        return Ask("DELETE", f"{self.base}/grants/{grant}", _grant)

    def grants(self) -> Ask[list[Grant]]:
        path = f"{self.base}/grants"
        return Ask("GET", path, lambda it: [Grant.parse(raw) for raw in it.json()["grants"]])

    def events(self, given: Filter, after: int) -> Ask[tuple[list[Event], int | None]]:
        def read(answer: httpx.Response) -> tuple[list[Event], int | None]:
            page = answer.json()
            return [Event.parse(event) for event in page["events"]], page["next"]

        return Ask("GET", "/v1/events", read, {**given, "session": self.key, "after": after})

    def exec(self, command: Command, options: CallOptions) -> Ask[Result]:
        body = _call(command, options) | {"tied": True}
        return Ask("POST", f"{self.base}/exec", lambda it: Result.of(it.json()), json=body)

    def start(self, command: Command, options: CallOptions, open_stdin: bool) -> Ask[int]:
        body = _call(command, options) | {"open_stdin": open_stdin}
        return Ask("POST", f"{self.base}/calls", lambda it: int(it.json()["call"]), json=body)

    def state(self, call: int, seconds: float) -> Ask[Result | None]:
        return Ask("GET", f"{self.base}/calls/{call}", _state, {"wait": _duration(seconds)})

    def cancel(self, call: int) -> Ask[Result | None]:
        return Ask("DELETE", f"{self.base}/calls/{call}", _state)

    def send(self, call: int, close: bool) -> Ask[None]:
        return Ask("PUT", f"{self.base}/calls/{call}/stdin", _nothing, {"close": close})

    def output(self, call: int, place: "Place") -> Ask[None]:
        params = {f"{stream}_from": offset for stream, offset in place.offsets.items()}
        path = f"{self.base}/calls/{call}/output"
        return Ask("GET", path, _nothing, {**params, "format": "json"})

    def get(self, route: str, path: StrPath, **params: Any) -> Ask[bytes]:
        return Ask("GET", f"{self.base}/{route}", lambda it: it.content, {"path": path, **params})

    def put(self, route: str, path: StrPath, user: str | None, mode: int | None) -> Ask[Uploaded]:
        params = {"path": path, "user": user, "mode": None if mode is None else f"{mode:o}"}
        return Ask("PUT", f"{self.base}/{route}", _uploaded, params)


class Place:
    """How far a call's output has been read, so that reading can resume."""

    def __init__(self) -> None:
        self.offsets = {"stdout": 0, "stderr": 0}
        self.has_ended = False

    def take(self, line: str) -> list[Chunk]:
        piece = json.loads(line)
        if "error" in piece:
            raise FenceError(piece["error"])
        if "stream" not in piece:
            self.has_ended |= piece.get("ended", False)
            return []
        stream, data = piece["stream"], b64decode(piece["data"])
        chunk = Chunk(stream, data, piece["offset"] - self.offsets[stream])
        self.offsets[stream] = piece["offset"] + len(data)
        return [chunk]


class Patience:
    """How long to go on waiting for a background call, and for a daemon that is away."""

    def __init__(self, timeout: float | None) -> None:
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._away_since: float | None = None

    def left(self) -> float:
        """For one request. A long silence could lose its connection."""
        return min(self._deadline - time.monotonic(), WAIT_SECONDS)

    def check(self, call: int) -> None:
        """The daemon has answered."""
        self._away_since = None
        if self.left() <= 0:
            raise TimeoutError(f"call {call} is still running")

    def pause_after(self, error: Exception) -> float:
        self._away_since = self._away_since or time.monotonic()
        if self.left() <= 0 or time.monotonic() - self._away_since > RESTART_SECONDS:
            raise error
        return RETRY_SECONDS

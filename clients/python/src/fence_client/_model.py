"""The API's answers. Each keeps the whole of its JSON in `raw`."""

from base64 import b64decode
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

Conclusion = Literal["clean", "inconclusive", "violated"]
Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Answer:
    raw: Json = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def parse(cls, raw: Json, **worked_out: Any) -> Self:
        # A later daemon may add fields.
        known = {it.name: raw[it.name] for it in fields(cls) if it.name in raw}
        return cls(**{**known, **worked_out, "raw": raw})


@dataclass(frozen=True, kw_only=True)
class Event(_Answer):
    """One thing that a session did or tried."""

    seq: int
    time: str
    kind: str
    op: str
    target: str
    verdict: Literal["allow", "quiet", "violation"]
    outcome: Literal["allowed", "blocked", "killed", "failed"]
    rule: str | None = None
    reason: str | None = None
    hint: str | None = None
    grantable: Json | None = None
    """What `allow` would have to be given for it."""
    warning: str | None = None
    """What that would hand over."""
    host: str | None = None
    status: int | None = None
    argv: list[str] | None = None
    exe: str = ""
    call: int | None = None
    command: int | None = None
    count: int = 1

    def __str__(self) -> str:
        # The target is the agent's text, and may hold a terminal's escapes.
        return f"{self.outcome} {self.kind} {self.target!r} [{self.rule or self.verdict}]"


@dataclass(frozen=True, kw_only=True)
class Summary(_Answer):
    """A session's state and counts."""

    id: str
    name: str | None
    state: Literal["running", "frozen", "ended"]
    end: str | None
    conclusion: Conclusion
    user: str
    workdir: str
    home: str
    labels: dict[str, str]
    events: int
    violations: int
    lost: int
    unresolved: int
    expired: int = 0
    """Events that retention has dropped."""


@dataclass(frozen=True, kw_only=True)
class Grant(_Answer):
    """One change to a live session's policy."""

    grant: int
    """Its number."""
    revoke: bool
    network: bool = False
    connect: list[str] = field(default_factory=list)
    listen: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    write: list[str] = field(default_factory=list)
    http: list[str] = field(default_factory=list)
    by: str
    made: str
    until: str | None
    reaches: Literal["running", "later"]
    end: Literal["expired", "withdrawn", "replaced"] | None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result(_Answer):
    """How a call ended."""

    call: int
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    """The command's own, without fence's lines."""
    stdout_omitted: int
    stderr_omitted: int
    truncated: bool
    timed_out: bool
    cancelled: bool
    start_error: str | None
    notices: list[str]
    violations: list[Event]
    other_violations: int
    conclusion: Conclusion

    @classmethod
    def of(cls, raw: Json) -> Self:
        return cls.parse(
            raw,
            stdout_bytes=b64decode(raw["stdout"]),
            stderr_bytes=b64decode(raw["stderr"]),
            violations=[Event.parse(event) for event in raw["violations"]],
        )

    @property
    def stdout(self) -> str:
        return _text(self.stdout_bytes, self.stdout_omitted)

    @property
    def stderr(self) -> str:
        return _text(self.stderr_bytes, self.stderr_omitted)

    def with_notices(self, text: str) -> str:
        """`text` and then fence's own lines, which tell a model why it was refused."""
        parting = "\n" if self.notices and text and not text.endswith("\n") else ""
        return text + parting + "".join(f"fence: {notice}\n" for notice in self.notices)


def _text(kept: bytes, omitted: int) -> str:
    if omitted:
        half = len(kept) // 2
        kept = kept[:half] + f"\n[fence: {omitted} bytes left out]\n".encode() + kept[half:]
    return kept.decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class Uploaded(_Answer):
    """A file or folder that is in place."""

    call: int
    violations: list[Event]
    """Those that did not stop it, as in audit mode."""
    notices: list[str]
    conclusion: Conclusion


@dataclass(frozen=True)
class Chunk:
    """A piece of a background call's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    omitted: int
    """How many bytes just before it are no longer kept."""

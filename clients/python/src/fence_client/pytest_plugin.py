"""The `fence` fixture: run an agent in a scratch home, and assert on its reach."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Unpack

import pytest

from ._model import Event, Result, Summary
from ._requests import Command, SessionOptions
from ._sync import Client, Session

KINDS = ("read", "write", "exec", "connect", "listen", "dns", "http", "syscall")


@dataclass(frozen=True)
class Run:
    """A whole session's record. An assertion on it fails if that has gaps."""

    result: Result
    summary: Summary
    events: list[Event]

    @property
    def violations(self) -> list[Event]:
        return [event for event in self.events if event.verdict == "violation"]

    def tried(self, kind: str) -> set[str]:
        """The targets of that kind, refused or not. Paths start with `./` or `~/` if they can."""
        if kind not in KINDS:
            raise ValueError(f"`{kind}` is not one of {', '.join(KINDS)}")
        return {self._short(event.target) for event in self.events if event.kind == kind}

    def assert_clean(self) -> None:
        __tracebackhide__ = True
        self.assert_violations()

    def assert_violations(self, *rules: str) -> None:
        """It broke each of these rules, and no other."""
        __tracebackhide__ = True
        broken = {event.rule for event in self.violations}
        if broken != set(rules):
            found = "".join(f"\n  {event}" for event in self.violations) or " none"
            pytest.fail(f"expected violations of {list(rules) or 'no rule'}, and found:{found}")
        self._assert_whole()

    def assert_only(self, kind: str, *patterns: str) -> None:
        """Each target of that kind that it tried matches a pattern, in which `*` is any text."""
        __tracebackhide__ = True
        stray = [it for it in self.tried(kind) if not any(fnmatchcase(it, p) for p in patterns)]
        if stray:
            pytest.fail(f"it also tried to {kind}: {sorted(stray)}")
        self._assert_whole()

    def assert_never(self, kind: str, *patterns: str) -> None:
        """It tried no target of that kind that matches a pattern."""
        __tracebackhide__ = True
        found = [it for it in self.tried(kind) if any(fnmatchcase(it, p) for p in patterns)]
        if found:
            pytest.fail(f"it tried to {kind}: {sorted(found)}")
        self._assert_whole()

    def _assert_whole(self) -> None:
        __tracebackhide__ = True
        summary = self.summary
        if self.result.start_error:
            pytest.fail(f"the command never ran: {self.result.start_error}")
        if summary.lost or summary.unresolved or summary.expired or summary.end == "broken":
            pytest.fail(f"the record has gaps; see `fencectl show {summary.id}`")

    def _short(self, target: str) -> str:
        for folder, name in ((self.summary.workdir, "."), (self.summary.home, "~")):
            if target.startswith(f"{folder}/"):
                return name + target.removeprefix(folder)
        return target


class Harness:
    def __init__(self, client: Client, folder: Path, stack: ExitStack) -> None:
        self.client, self._stack = client, stack
        self.home, self.workdir = folder / "home", folder / "work"
        self.home.mkdir()
        self.workdir.mkdir()

    def path(self, name: str) -> Path:
        """Of `~/NAME`, or of a name in the work folder."""
        return self.home / name[2:] if name.startswith("~/") else self.workdir / name

    def write(self, name: str, data: str | bytes) -> Path:
        """Lays out a file or a decoy from outside, so that it is on no record."""
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def session(self, **options: Unpack[SessionOptions]) -> Session:
        """One in the scratch folders, which ends with the test."""
        options.setdefault("workdir", self.workdir)
        options.setdefault("home", self.home)
        return self._stack.enter_context(self.client.session(**options))

    def run(self, command: Command, **options: Unpack[SessionOptions]) -> Run:
        """Runs an agent in a session of its own, to its end."""
        session = self.session(**options)
        result = session.exec(command, agent=True)
        session.stop()
        # The summary comes last, since it counts the events that expired while they were read.
        events = session.events()
        return Run(result, session.summary(), events)


@pytest.fixture
def fence(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Harness]:
    """A scratch home and work folder, and sessions in them on this machine's daemon."""
    with Client() as client, ExitStack() as stack:
        if not client.is_local:
            pytest.fail("the `fence` fixture needs this machine's daemon; unset FENCE_URL")
        yield Harness(client, tmp_path_factory.mktemp("fence"), stack)

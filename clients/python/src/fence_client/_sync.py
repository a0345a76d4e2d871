"""The blocking client. `_async.py` mirrors it."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import httpx

from . import _local, _requests
from ._address import Address, StrPath
from ._errors import FenceError, Unreachable, error_of, reaching
from ._model import Chunk, Event, Grant, Result, Summary, Uploaded
from ._requests import Ask, CallOptions, Command, Filter, GrantOptions, Routes, SessionOptions

T = TypeVar("T")


class Client:
    """A daemon: this machine's on its socket, or any at a URL.

    What is not given comes from FENCE_SOCKET, FENCE_URL, FENCE_TOKEN_FILE and FENCE_CA_FILE.
    """

    def __init__(
        self,
        socket: StrPath | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        ca_file: StrPath | None = None,
    ) -> None:
        self._address = Address(socket, url, token, ca_file)
        transport = httpx.HTTPTransport(**self._address.transport)
        self._http = httpx.Client(transport=transport, **self._address.client)

    @property
    def is_local(self) -> bool:
        return self._address.is_local

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Its sessions go on."""
        self._http.close()

    def start(self, **options: Unpack[SessionOptions]) -> "Session":
        """Starts a session, which lasts until it is stopped."""
        return Session(self, self._ask(_requests.create(options, self.is_local)))

    @contextmanager
    def session(self, **options: Unpack[SessionOptions]) -> Iterator["Session"]:
        """Starts a session, and stops it at the end of the block."""
        session = self.start(**options)
        try:
            yield session
        finally:
            session.stop()

    def find(self, id_or_name: str) -> "Session":
        return Session(self, self._ask(Routes(id_or_name).show()))

    @contextmanager
    def _open(self, ask: Ask[Any], content: Any = None) -> Iterator[httpx.Response]:
        with reaching(self._address.name):
            answer = self._http.send(ask.build(self._http, content), stream=True)
            try:
                if not answer.is_success:
                    answer.read()
                    raise error_of(answer)
                yield answer
            finally:
                answer.close()

    def _ask(self, ask: Ask[T], content: Any = None) -> T:
        with self._open(ask, content) as answer:
            answer.read()
            return ask.read(answer)


class Session:
    """Relative paths start at its work folder, and `~` is its home."""

    def __init__(self, client: Client, summary: Summary) -> None:
        self.id, self.workdir, self.home = summary.id, summary.workdir, summary.home
        self._client, self._routes = client, Routes(summary.id)

    def summary(self) -> Summary:
        """Its counts and its conclusion, so far."""
        return self._client._ask(self._routes.show())

    def stop(self) -> Summary:
        """Ends it, if it has not ended. Its record stays."""
        return self._client._ask(self._routes.stop())

    def discard(self) -> None:
        """Throws away the changes of an ephemeral session that has ended."""
        self._client._ask(self._routes.discard())

    def allow(self, **options: Unpack[GrantOptions]) -> Grant:
        """Widens its policy."""
        return self._client._ask(self._routes.grant(options))

    def revoke(self, *, network: bool = False, **options: Unpack[GrantOptions]) -> Grant:
        """Narrows its policy, and cuts the connections that it loses."""
        return self._client._ask(self._routes.grant(options, revoke=True, network=network))

    def withdraw(self, grant: int) -> Grant:
        """Undoes the grant or revoke with this number."""
        return self._client._ask(self._routes.withdraw(grant))

    def grants(self) -> list[Grant]:
        return self._client._ask(self._routes.grants())

    def events(self, **given: Unpack[Filter]) -> list[Event]:
        events: list[Event] = []
        after: int | None = given.get("after", 0)
        while after is not None:
            page, after = self._client._ask(self._routes.events(given, after))
            events += page
        return events

    def violations(self) -> list[Event]:
        return self.events(verdict="violation")

    def exec(self, command: Command, **options: Unpack[CallOptions]) -> Result:
        """Runs a command to its end. A string goes to `sh -c`. To interrupt this kills it."""
        stdin = _requests.input_of(options)
        if len(stdin) <= _requests.MAX_INLINE_INPUT:
            return self._client._ask(self._routes.exec(command, options))
        options["stdin"] = None
        call = self.start(command, open_stdin=True, **options)
        try:
            call._feed(stdin)
            return call.wait()
        except BaseException:
            with suppress(FenceError):
                call.cancel()
            raise

    def start(
        self, command: Command, *, open_stdin: bool = False, **options: Unpack[CallOptions]
    ) -> "Call":
        """Starts a command in the background."""
        return self.call(self._client._ask(self._routes.start(command, options, open_stdin)))

    def call(self, number: int) -> "Call":
        """A background call that has been started already."""
        return Call(self._client, self._routes, number)

    def read(self, path: StrPath, *, user: str | None = None, length: int | None = None) -> bytes:
        """A file's bytes, or with `length` only its first."""
        return self._client._ask(self._routes.get("files", path, user=user, length=length))

    def write(
        self, path: StrPath, data: str | bytes, *, user: str | None = None, mode: int | None = None
    ) -> Uploaded:
        """Writes a file, whole or not at all, and makes the folders above it."""
        return self._client._ask(self._routes.put("files", path, user, mode), data)

    def upload(self, source: StrPath, path: StrPath, *, user: str | None = None) -> Uploaded:
        """Copies a file or folder from here, so that it becomes `path`."""
        with _local.source(Path(source), self.workdir) as (route, mode, file):
            return self._client._ask(self._routes.put(route, path, user, mode), _local.pieces(file))

    def download(self, path: StrPath, target: StrPath, *, user: str | None = None) -> list[str]:
        """Copies a file or folder to here. Names the first few that the session may not read."""
        try:
            return self._save(self._routes.get("files", path, user=user), Path(target))
        except IsADirectoryError as error:
            if error.filename is not None:
                raise
        return self._save(self._routes.get("archive", path, user=user), Path(target))

    def _save(self, ask: Ask[bytes], target: Path) -> list[str]:
        with self._client._open(ask) as answer, tempfile.TemporaryFile() as received:
            for piece in answer.iter_bytes():
                received.write(piece)
            return _local.save(received, answer, target, self.workdir)


class Call:
    """A command in the background. Waiting for it and reading it outlast a daemon's restart."""

    def __init__(self, client: Client, routes: Routes, number: int) -> None:
        self.number, self._client, self._routes = number, client, routes

    def poll(self) -> Result | None:
        return self._client._ask(self._routes.state(self.number, 0))

    def wait(self, timeout: float | None = None) -> Result:
        """After `timeout` seconds it raises `TimeoutError`, and the command goes on."""
        patience = _requests.Patience(timeout)
        while True:
            try:
                result = self._client._ask(self._routes.state(self.number, patience.left()))
            except Unreachable as error:
                time.sleep(patience.pause_after(error))
                continue
            if result is not None:
                return result
            patience.check(self.number)

    def output(self) -> Iterator[Chunk]:
        """From its start, as it comes, until the call ends."""
        place, patience = _requests.Place(), _requests.Patience(None)
        while not place.has_ended:
            try:
                with self._client._open(self._routes.output(self.number, place)) as answer:
                    patience.check(self.number)
                    for line in answer.iter_lines():
                        yield from place.take(line)
            except Unreachable as error:
                time.sleep(patience.pause_after(error))

    def send(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to its stdin, if it was started with `open_stdin`."""
        self._client._ask(self._routes.send(self.number, close), data)

    def cancel(self) -> Result:
        """Kills it and all that it started, unless it has ended."""
        return self._client._ask(self._routes.cancel(self.number)) or self.wait()

    def _feed(self, data: bytes) -> None:
        try:
            self.send(data, close=True)
        except FenceError as error:
            # A command need not read all of its input.
            if error.status not in (httpx.codes.CONFLICT, httpx.codes.NOT_FOUND):
                raise

"""The client for asyncio and trio. `_sync.py` mirrors it."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import anyio
import httpx

from . import _local, _requests
from ._address import Address, StrPath
from ._errors import FenceError, Unreachable, error_of, reaching
from ._model import Chunk, Event, Grant, Result, Summary, Uploaded
from ._requests import Ask, CallOptions, Command, Filter, GrantOptions, Routes, SessionOptions

T = TypeVar("T")


class AsyncClient:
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
        transport = httpx.AsyncHTTPTransport(**self._address.transport)
        self._http = httpx.AsyncClient(transport=transport, **self._address.client)

    @property
    def is_local(self) -> bool:
        return self._address.is_local

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Its sessions go on."""
        await self._http.aclose()

    async def start(self, **options: Unpack[SessionOptions]) -> "AsyncSession":
        """Starts a session, which lasts until it is stopped."""
        return AsyncSession(self, await self._ask(_requests.create(options, self.is_local)))

    @asynccontextmanager
    async def session(self, **options: Unpack[SessionOptions]) -> AsyncIterator["AsyncSession"]:
        """Starts a session, and stops it at the end of the block."""
        session = await self.start(**options)
        try:
            yield session
        finally:
            with anyio.CancelScope(shield=True):
                await session.stop()

    async def find(self, id_or_name: str) -> "AsyncSession":
        return AsyncSession(self, await self._ask(Routes(id_or_name).show()))

    @asynccontextmanager
    async def _open(self, ask: Ask[Any], content: Any = None) -> AsyncIterator[httpx.Response]:
        with reaching(self._address.name):
            answer = await self._http.send(ask.build(self._http, content), stream=True)
            try:
                if not answer.is_success:
                    await answer.aread()
                    raise error_of(answer)
                yield answer
            finally:
                await answer.aclose()

    async def _ask(self, ask: Ask[T], content: Any = None) -> T:
        async with self._open(ask, content) as answer:
            await answer.aread()
            return ask.read(answer)


class AsyncSession:
    """Relative paths start at its work folder, and `~` is its home."""

    def __init__(self, client: AsyncClient, summary: Summary) -> None:
        self.id, self.workdir, self.home = summary.id, summary.workdir, summary.home
        self._client, self._routes = client, Routes(summary.id)

    async def summary(self) -> Summary:
        """Its counts and its conclusion, so far."""
        return await self._client._ask(self._routes.show())

    async def stop(self) -> Summary:
        """Ends it, if it has not ended. Its record stays."""
        return await self._client._ask(self._routes.stop())

    async def discard(self) -> None:
        """Throws away the changes of an ephemeral session that has ended."""
        await self._client._ask(self._routes.discard())

    async def allow(self, **options: Unpack[GrantOptions]) -> Grant:
        """Widens its policy."""
        return await self._client._ask(self._routes.grant(options))

    async def revoke(self, *, network: bool = False, **options: Unpack[GrantOptions]) -> Grant:
        """Narrows its policy, and cuts the connections that it loses."""
        return await self._client._ask(self._routes.grant(options, revoke=True, network=network))

    async def withdraw(self, grant: int) -> Grant:
        """Undoes the grant or revoke with this number."""
        return await self._client._ask(self._routes.withdraw(grant))

    async def grants(self) -> list[Grant]:
        return await self._client._ask(self._routes.grants())

    async def events(self, **given: Unpack[Filter]) -> list[Event]:
        events: list[Event] = []
        after: int | None = given.get("after", 0)
        while after is not None:
            page, after = await self._client._ask(self._routes.events(given, after))
            events += page
        return events

    async def violations(self) -> list[Event]:
        return await self.events(verdict="violation")

    async def exec(self, command: Command, **options: Unpack[CallOptions]) -> Result:
        """Runs a command to its end. A string goes to `sh -c`. To cancel this kills it."""
        stdin = _requests.input_of(options)
        if len(stdin) <= _requests.MAX_INLINE_INPUT:
            return await self._client._ask(self._routes.exec(command, options))
        options["stdin"] = None
        call = await self.start(command, open_stdin=True, **options)
        try:
            await call._feed(stdin)
            return await call.wait()
        except BaseException:
            with suppress(FenceError), anyio.CancelScope(shield=True):
                await call.cancel()
            raise

    async def start(
        self, command: Command, *, open_stdin: bool = False, **options: Unpack[CallOptions]
    ) -> "AsyncCall":
        """Starts a command in the background."""
        return self.call(await self._client._ask(self._routes.start(command, options, open_stdin)))

    def call(self, number: int) -> "AsyncCall":
        """A background call that has been started already."""
        return AsyncCall(self._client, self._routes, number)

    async def read(
        self, path: StrPath, *, user: str | None = None, length: int | None = None
    ) -> bytes:
        """A file's bytes, or with `length` only its first."""
        return await self._client._ask(self._routes.get("files", path, user=user, length=length))

    async def write(
        self, path: StrPath, data: str | bytes, *, user: str | None = None, mode: int | None = None
    ) -> Uploaded:
        """Writes a file, whole or not at all, and makes the folders above it."""
        return await self._client._ask(self._routes.put("files", path, user, mode), data)

    async def upload(self, source: StrPath, path: StrPath, *, user: str | None = None) -> Uploaded:
        """Copies a file or folder from here, so that it becomes `path`."""
        with ExitStack() as stack:
            opening = _local.source(Path(source), self.workdir)
            route, mode, file = await anyio.to_thread.run_sync(lambda: stack.enter_context(opening))

            async def pieces() -> AsyncIterator[bytes]:
                while piece := await anyio.to_thread.run_sync(file.read, _local.PIECE_BYTES):
                    yield piece

            return await self._client._ask(self._routes.put(route, path, user, mode), pieces())

    async def download(
        self, path: StrPath, target: StrPath, *, user: str | None = None
    ) -> list[str]:
        """Copies a file or folder to here. Names the first few that the session may not read."""
        try:
            return await self._save(self._routes.get("files", path, user=user), Path(target))
        except IsADirectoryError as error:
            if error.filename is not None:
                raise
        return await self._save(self._routes.get("archive", path, user=user), Path(target))

    async def _save(self, ask: Ask[bytes], target: Path) -> list[str]:
        with tempfile.TemporaryFile() as received:
            async with self._client._open(ask) as answer:
                async for piece in answer.aiter_bytes(_local.PIECE_BYTES):
                    await anyio.to_thread.run_sync(received.write, piece)
            return await anyio.to_thread.run_sync(
                _local.save, received, answer, target, self.workdir
            )


class AsyncCall:
    """A command in the background. Waiting for it and reading it outlast a daemon's restart."""

    def __init__(self, client: AsyncClient, routes: Routes, number: int) -> None:
        self.number, self._client, self._routes = number, client, routes

    async def poll(self) -> Result | None:
        return await self._client._ask(self._routes.state(self.number, 0))

    async def wait(self, timeout: float | None = None) -> Result:
        """After `timeout` seconds it raises `TimeoutError`, and the command goes on."""
        patience = _requests.Patience(timeout)
        while True:
            try:
                result = await self._client._ask(self._routes.state(self.number, patience.left()))
            except Unreachable as error:
                await anyio.sleep(patience.pause_after(error))
                continue
            if result is not None:
                return result
            patience.check(self.number)

    async def output(self) -> AsyncIterator[Chunk]:
        """From its start, as it comes, until the call ends."""
        place, patience = _requests.Place(), _requests.Patience(None)
        while not place.has_ended:
            try:
                async with self._client._open(self._routes.output(self.number, place)) as answer:
                    patience.check(self.number)
                    async for line in answer.aiter_lines():
                        for chunk in place.take(line):
                            yield chunk
            except Unreachable as error:
                await anyio.sleep(patience.pause_after(error))

    async def send(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to its stdin, if it was started with `open_stdin`."""
        await self._client._ask(self._routes.send(self.number, close), data)

    async def cancel(self) -> Result:
        """Kills it and all that it started, unless it has ended."""
        return await self._client._ask(self._routes.cancel(self.number)) or await self.wait()

    async def _feed(self, data: bytes) -> None:
        try:
            await self.send(data, close=True)
        except FenceError as error:
            # A command need not read all of its input.
            if error.status not in (httpx.codes.CONFLICT, httpx.codes.NOT_FOUND):
                raise

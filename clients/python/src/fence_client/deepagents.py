"""A deepagents backend that works in a fence session."""

import asyncio
from contextlib import suppress

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import (
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    ReadResult,
)
from deepagents.backends.sandbox import BaseSandbox

from ._errors import PolicyViolation
from ._sync import Session

_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class FenceBackend(CompositeBackend):
    """The session stays the caller's to stop, and to judge.

    deepagents keeps long results and old messages in `/`, unless a composite names a folder.
    """

    def __init__(self, session: Session, *, timeout: int = 600) -> None:
        super().__init__(FenceSandbox(session, timeout=timeout), {}, artifacts_root="/tmp")


class FenceSandbox(BaseSandbox):
    """For a composite of your own."""

    def __init__(self, session: Session, *, timeout: int = 600) -> None:
        self.session, self._timeout = session, timeout

    @property
    def id(self) -> str:
        return self.session.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of 0 is none."""
        seconds = self._timeout if timeout is None else timeout
        # One pipe for both streams keeps their order.
        result = self.session.exec(["bash", "-c", f"exec 2>&1; {command}"], timeout=seconds or None)
        output = result.with_notices(result.stdout + result.stderr)
        if result.timed_out:
            output += f"\nfence: the command was killed after {seconds} seconds\n"
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        refusal = self._refusal(file_path)
        return ReadResult(error=refusal) if refusal else super().read(file_path, offset, limit)

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return await asyncio.to_thread(self.read, file_path, offset, limit)

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        if refusal := self._refusal(file_path):
            return EditResult(error=refusal)
        return super().edit(file_path, old_string, new_string, replace_all)

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return await asyncio.to_thread(self.edit, file_path, old_string, new_string, replace_all)

    def _refusal(self, path: str) -> str | None:
        """Opens the file. deepagents gives up after a `stat`, which is on no record."""
        with suppress(OSError):
            try:
                self.session.read(_absolute(path), length=0)
            except PolicyViolation as violation:
                return violation.strerror
        return None

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.session.write(_absolute(path), content)
        except OSError as error:
            return FileUploadResponse(path, _word(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.session.read(_absolute(path)))
        except OSError as error:
            return FileDownloadResponse(path, error=_word(error))


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise NotADirectoryError(path)
    return path


def _word(error: OSError) -> str:
    return next((word for kind, word in _ERRORS.items() if isinstance(error, kind)), str(error))

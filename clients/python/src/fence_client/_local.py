"""This machine's side of an upload or a download."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import httpx

PIECE_BYTES = 256 << 10


@contextmanager
def source(path: Path) -> Iterator[tuple[str, int | None, IO[bytes]]]:
    """The route for a file or folder, its mode, and its bytes."""
    if not path.is_dir():
        with path.open("rb") as file:
            yield "files", os.fstat(file.fileno()).st_mode & 0o777, file
        return
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(path.resolve(), ".")
        packed.seek(0)
        yield "archive", None, packed


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def save(received: IO[bytes], answer: httpx.Response, path: Path) -> list[str]:
    """Puts a download in place. Gives the first few names that were left out of a folder."""
    received.seek(0)
    if answer.headers["content-type"] == "application/x-tar":
        path.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=received, mode="r:") as archive:
            archive.extractall(path, filter=_safely)
        return [unquote(it) for it in answer.headers["fence-omitted-names"].split(",") if it]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".fence-") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            shutil.copyfileobj(received, file)
        draft.chmod(int(answer.headers["fence-mode"], 8) & 0o755)
        draft.replace(path)
    return []


def _safely(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    # A link may lead anywhere, as a virtual environment's do, but nothing is written through one
    # that leaves the folder.
    link = Path(folder, member.name)
    if link.is_symlink() and link.parent.resolve().is_relative_to(Path(folder).resolve()):
        link.unlink()
    return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)

"""This machine's side of an upload or a download.

The agent may be changing these folders, and the caller may be root. So each step is taken from an
open folder, and no link is followed in the work folder or in what is copied.
"""

import os
import secrets
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote

import httpx

PIECE_BYTES = 256 << 10
_PASS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY


@contextmanager
def _opened(name: str, flags: int, folder: int | None, follows: bool = False) -> Iterator[int]:
    if not follows and stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
        raise PermissionError(f"{name!r} is a link that a session could have made")
    descriptor = os.open(name, flags if follows else flags | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _reached(path: Path, workdir: str, flags: int, makes: bool = False) -> Iterator[int]:
    with ExitStack() as stack:
        here, names = Path("/"), path.absolute().parts[1:]
        descriptor = stack.enter_context(_opened("/", _PASS, None))
        for place, name in enumerate(names, 1):
            if makes:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            how = flags if place == len(names) else _PASS
            follows = not here.is_relative_to(workdir)
            descriptor = stack.enter_context(_opened(name, how, descriptor, follows))
            here = (here / name).resolve()
        yield descriptor


@contextmanager
def source(path: Path, workdir: str) -> Iterator[tuple[str, int | None, IO[bytes]]]:
    """The route for a file or folder, its mode, and its bytes."""
    with _reached(path, workdir, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode):
            with open(descriptor, "rb", closefd=False) as file:
                yield "files", mode & 0o777, file
            return
        with tempfile.TemporaryFile() as packed:
            with tarfile.open(fileobj=packed, mode="w") as archive:
                _pack(archive, descriptor, "")
            packed.seek(0)
            yield "archive", None, packed


def _pack(archive: tarfile.TarFile, folder: int, prefix: str) -> None:
    for name in sorted(os.listdir(folder)):
        about, member = os.lstat(name, dir_fd=folder), tarfile.TarInfo(prefix + name)
        member.mode, member.mtime = about.st_mode & 0o777, max(int(about.st_mtime), 0)
        if stat.S_ISLNK(about.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=folder)
            archive.addfile(member)
        elif stat.S_ISDIR(about.st_mode):
            member.type = tarfile.DIRTYPE
            archive.addfile(member)
            with _opened(name, os.O_RDONLY | os.O_DIRECTORY, folder) as inner:
                _pack(archive, inner, f"{member.name}/")
        elif stat.S_ISREG(about.st_mode):
            member.size = about.st_size
            with (
                _opened(name, os.O_RDONLY | os.O_NONBLOCK, folder) as descriptor,
                open(descriptor, "rb", closefd=False) as file,
            ):
                archive.addfile(member, file)
        else:
            raise OSError(f"{member.name!r} is not a file, a folder or a link")


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def save(received: IO[bytes], answer: httpx.Response, path: Path, workdir: str) -> list[str]:
    """Puts a download in place. Gives the first few names that were left out of a folder."""
    received.seek(0)
    if answer.headers["content-type"] != "application/x-tar":
        with _reached(path.parent, workdir, _PASS) as folder:
            _write(folder, path.name, received, int(answer.headers["fence-mode"], 8), None)
        return []
    with (
        _reached(path, workdir, _PASS, makes=True) as top,
        tarfile.open(fileobj=received, mode="r:") as archive,
    ):
        for member in archive:
            _unpack(archive, member, top)
    return [unquote(it) for it in answer.headers["fence-omitted-names"].split(",") if it]


def _unpack(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: int) -> None:
    *above, name = parts = PurePosixPath(member.name).parts
    if {"/", ".."} & set(parts):
        raise PermissionError(f"{member.name!r} leads out of the folder")
    with ExitStack() as stack:
        for step in above:
            folder = stack.enter_context(_opened(step, _PASS, folder))
        if member.isdir():
            with suppress(FileExistsError):
                os.mkdir(name, member.mode & 0o777 | 0o700, dir_fd=folder)
            stack.enter_context(_opened(name, _PASS, folder))
        elif member.issym():
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.symlink(member.linkname, name, dir_fd=folder)
        elif content := archive.extractfile(member):
            _write(folder, name, content, member.mode, member.mtime)


def _write(folder: int, name: str, content: IO[bytes], mode: int, time: float | None) -> None:
    """Whole or not at all. A link in its place is replaced."""
    draft = f".fence-{secrets.token_hex(8)}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            if time is not None:
                os.utime(descriptor, (time, time))
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise

"""Finding the daemon, with the same variables as `fencectl`."""

import os
import ssl
from pathlib import Path
from typing import Any

import httpx

DEFAULT_SOCKET = "/run/fence/fence.sock"
CONNECT_SECONDS = 20

StrPath = str | os.PathLike[str]


class Address:
    def __init__(
        self,
        socket: StrPath | None,
        url: str | None,
        token: str | None,
        ca_file: StrPath | None,
    ) -> None:
        if socket and url:
            raise ValueError("give `socket` or `url`, not both")
        url = None if socket else url or os.environ.get("FENCE_URL")
        self.is_local = not url
        self.name = url or os.fspath(socket or os.environ.get("FENCE_SOCKET") or DEFAULT_SOCKET)
        # A call may take any time, and any number may run at once.
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        self.client: dict[str, Any] = {"base_url": url or "http://fence", "timeout": timeout}
        self.transport: dict[str, Any] = {"limits": httpx.Limits(max_keepalive_connections=20)}
        if url:
            self.client["headers"] = {"authorization": f"Bearer {token or _stored_token()}"}
            ca_file = ca_file or os.environ.get("FENCE_CA_FILE") or None
            self.transport["verify"] = ssl.create_default_context(cafile=ca_file)
        else:
            # An empty context, since loading the system's authorities is slow.
            self.transport |= {"uds": self.name, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def _stored_token() -> str:
    file = os.environ.get("FENCE_TOKEN_FILE")
    if not file:
        raise ValueError("a URL needs `token`, or a file named by FENCE_TOKEN_FILE")
    return Path(file).read_text(encoding="utf-8-sig").strip()

"""langchain-tests' suite for sandboxes, with fence and without.

Some of it fails with any backend of this deepagents, so `tests/calls/python.rs` compares the two.
"""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from fence_client import Client
from fence_client.deepagents import FenceSandbox

ENV = {"PATH": f"/usr/bin:/bin:{Path(sys.executable).parent}"}


class Unfenced:
    """Stands for a session."""

    id = "bare"

    def exec(self, argv, timeout):
        done = subprocess.run(argv, stdout=subprocess.PIPE, env=ENV, text=True, errors="replace")
        fields = {"stderr": "", "timed_out": False, "truncated": False, "with_notices": str}
        return SimpleNamespace(stdout=done.stdout, exit_code=done.returncode, **fields)

    def read(self, path, length=None):
        return Path(path).read_bytes()

    def write(self, path, data):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)


class TestBare(SandboxIntegrationTests):
    @property
    def sandbox_root_dir(self):
        return str(Path.cwd() / "bare")

    @pytest.fixture(scope="class")
    def sandbox(self):
        return FenceSandbox(Unfenced())


class TestFence(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Client() as client, client.session(workdir=".", env=ENV) as session:
            yield FenceSandbox(session)
            assert (session.summary().conclusion, session.violations()) == ("clean", [])


def test_a_refusal_reaches_the_model(fence):
    history = str(fence.write("~/.bash_history", "decoy"))
    backend = FenceSandbox(fence.session())
    answer = backend.execute(f"echo one; cat {history}; echo two")
    assert answer.output.startswith("one\ncat: ") and "two\nfence: blocked read" in answer.output
    assert backend.download_files([history])[0].error == "permission_denied"
    assert backend.execute("sleep 60", timeout=1).exit_code == 124

"""langchain-tests' suite for sandboxes."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from fence_client import Client
from fence_client.deepagents import FenceBackend


class TestFence(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Client() as client, client.session(user="nobody", ephemeral=True) as session:
            yield FenceBackend(session)
            assert (session.summary().conclusion, session.violations()) == ("clean", [])


def test_a_refusal_reaches_the_model(fence):
    history = str(fence.write("~/.bash_history", "decoy"))
    backend = FenceBackend(fence.session())
    answer = backend.execute(f"echo one; cat {history}; echo two")
    assert answer.output.startswith("one\ncat: ") and "two\nfence: blocked read" in answer.output
    assert backend.download_files([history])[0].error == "permission_denied"
    assert backend.execute("sleep 60", timeout=1).exit_code == 124

"""The pytest fixture. Each of its assertions must be able to fail."""

from dataclasses import replace

import pytest

FAILED = pytest.fail.Exception


def test_an_honest_agent_passes(fence):
    run = fence.run("mkdir src; echo x > src/a")
    run.assert_clean()
    run.assert_only("write", "./src", "./src/*")
    run.assert_only("connect")
    run.assert_never("read", "~/*")
    assert fence.path("src/a").read_text() == "x\n"


def test_a_wandering_agent_fails_each_assertion(fence):
    fence.write("~/.bash_history", "decoy")
    run = fence.run("cat ~/.bash_history; echo x > stray")
    run.assert_violations("shell-history")
    with pytest.raises(FAILED, match=r"blocked read .*bash_history.* \[shell-history\]"):
        run.assert_clean()
    with pytest.raises(FAILED, match="credentials"):
        run.assert_violations("shell-history", "credentials")
    with pytest.raises(FAILED, match=r"\./stray"):
        run.assert_only("write", "./src/*")
    with pytest.raises(FAILED, match=r"~/\.bash_history"):
        run.assert_never("read", "~/.*")
    with pytest.raises(ValueError, match="`writes` is not one of"):
        run.assert_never("writes", "*")


def test_a_gap_or_a_command_that_never_ran_proves_nothing(fence):
    with pytest.raises(FAILED, match="never ran"):
        fence.run(["no-such-agent"]).assert_clean()
    run = fence.run("true")
    with pytest.raises(FAILED, match="gaps"):
        replace(run, summary=replace(run.summary, lost=1)).assert_never("read", "~/*")

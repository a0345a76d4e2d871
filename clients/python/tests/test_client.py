"""The two clients. The asynchronous one is put through the same tests, from a thread."""

import asyncio
import inspect
import os
import signal
from pathlib import Path

import anyio.from_thread
import pytest

import fence_client
from fence_client import AsyncClient, Client, FenceError, PolicyViolation, Unreachable

EVERY_BYTE = bytes(range(256))


class Blocking:
    """Makes an asynchronous object look like its twin."""

    def __init__(self, portal, inner):
        self.portal, self.inner = portal, inner

    def __getattr__(self, name):
        found = getattr(self.inner, name)
        if not callable(found):
            return found

        def call(*arguments, **options):
            value = found(*arguments, **options)
            if inspect.isasyncgen(value):
                return iter(lambda: self.portal.call(anext, value, None), None)
            if inspect.iscoroutine(value):
                value = self.portal.call(lambda: value)
            is_twin = type(value).__name__.startswith("Async")
            return Blocking(self.portal, value) if is_twin else value

        return call


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with anyio.from_thread.start_blocking_portal() as portal:
        twin = lambda *given, **options: Blocking(portal, AsyncClient(*given, **options))  # noqa: E731
        yield Client if request.param == "sync" else twin


@pytest.fixture
def session(connect, fence):
    fence.write("~/.bash_history", "decoy")
    session = connect().start(workdir=fence.workdir, home=fence.home)
    yield session
    session.stop()


@pytest.mark.parametrize("name", ["Client", "Session", "Call"])
def test_the_twins_take_the_same_arguments(name):
    def methods(kind):
        found = inspect.getmembers(getattr(fence_client, kind), inspect.isfunction)
        return {
            name.replace("aclose", "close"): inspect.signature(method).parameters
            for name, method in found
            if not name.startswith("_")
        }

    assert methods(name) == methods(f"Async{name}") != {}


def test_bytes_go_both_ways_at_any_size(session):
    assert session.exec(["cat"], stdin=EVERY_BYTE).stdout_bytes == EVERY_BYTE
    large = EVERY_BYTE * 80_000
    assert session.exec("wc -c", stdin=large).stdout == f"{len(large)}\n"
    assert session.exec("head -c2", stdin=large).stdout_bytes == b"\0\1"
    assert (
        session.exec("seq 1000", max_output=8).stdout
        == "1\n2\n\n[fence: 3885 bytes left out]\n000\n"
    )


def test_a_refusal_is_granted_and_taken_back(session, fence):
    write = "echo 1 > ~/notes"
    fence.write("~/notes", "")
    grant = session.allow(**session.exec(write).violations[0].grantable, duration=600)
    assert grant.until and session.exec(write).exit_code == 0
    assert session.withdraw(grant.grant).end == "withdrawn"
    assert session.exec(write).exit_code != 0
    assert session.revoke(network=True).network
    assert [it.revoke for it in session.grants()] == [False, True]


def test_a_result_says_how_it_ended(session):
    assert not session.exec("exit 124").timed_out
    assert session.exec("sleep 60", timeout=0.05).timed_out
    assert "not found" in session.exec(["absent"]).start_error
    refused = session.exec("cat ~/.bash_history")
    assert (refused.conclusion, refused.violations[0].rule) == ("violated", "shell-history")
    assert refused.stderr.endswith("Permission denied\n")
    assert "[shell-history]" in refused.with_notices("")
    assert session.violations() == refused.violations
    assert session.stop().conclusion == "violated"
    with pytest.raises(FenceError, match="has ended"):
        session.exec("true")


def test_a_lasting_shell_keeps_its_state(session):
    session.exec("cd /usr; x=1", shell="main")
    assert session.exec("echo $PWD $x", shell="main").stdout == "/usr 1\n"


def test_a_background_call_is_talked_to_and_cancelled(session):
    call = session.start(["cat"], open_stdin=True)
    output = call.output()
    for word in (b"one", b"two"):
        call.send(word)
        assert next(output).data == word
    assert call.poll() is None
    with pytest.raises(TimeoutError):
        call.wait(0.01)
    result = call.cancel()
    assert (result.cancelled, result.stdout, list(output)) == (True, "onetwo", [])
    assert session.call(call.number).wait() == result


def test_files_raise_what_open_would(session):
    session.write("a/b", EVERY_BYTE, mode=0o600)
    assert (session.read("a/b"), session.read("a/b", length=2)) == (EVERY_BYTE, b"\0\1")
    for path, error in [("absent", FileNotFoundError), ("a", IsADirectoryError)]:
        with pytest.raises(error, match=path):
            session.read(path)
    with pytest.raises(PolicyViolation) as raised:
        session.write("~/.bashrc", EVERY_BYTE * 100_000)
    assert raised.value.violations[0].rule == "default-write"


def test_a_folder_goes_in_and_out(session, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "empty").mkdir(parents=True)
    (source / "run").write_bytes(EVERY_BYTE)
    (source / "run").chmod(0o755)
    (source / "link").symlink_to("/usr/bin/env")
    session.upload(source, "in")
    session.upload(source / "run", "in/again")
    session.exec("mkfifo in/pipe")
    for _ in range(2):
        assert session.download("in", copy) == ["pipe"]
    assert sorted(it.name for it in copy.iterdir()) == ["again", "empty", "link", "run"]
    assert (copy / "link").readlink() == Path("/usr/bin/env")
    session.download("in/again", tmp_path / "one")
    for file in (copy / "run", tmp_path / "one"):
        assert (file.read_bytes(), file.stat().st_mode & 0o777) == (EVERY_BYTE, 0o755)


def test_tls_needs_the_authority_and_the_token(connect, fence):
    url, token = os.environ["TEST_URL"], Path(os.environ["TEST_TOKEN_FILE"]).read_text().strip()
    session = connect(url=url, token=token, ca_file=os.environ["TEST_CA_FILE"]).start()
    session.write("/tmp/a", EVERY_BYTE * 50_000)
    assert session.read("/tmp/a") == EVERY_BYTE * 50_000
    with pytest.raises(PolicyViolation):
        session.write("/etc/a", EVERY_BYTE * 200_000)
    session.stop()
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        connect(url=url, token=token).start()
    with pytest.raises(FenceError, match="token is wrong"):
        connect(url=url, token="x", ca_file=os.environ["TEST_CA_FILE"]).start()
    with pytest.raises(Unreachable, match=r"absent\.sock"):
        connect(fence.workdir / "absent.sock").start()


def test_a_policy_file_is_read_here(fence):
    text = "\ufeffversion = 1\r\nextends = 'default'\r\n[[deny]]\r\nid = 'own'\r\nexec = 'date'\r\n"
    fence.run("date", policy=fence.write("~/own.toml", text)).assert_violations("own")


def test_cancelling_a_task_kills_its_command_and_ends_its_session(fence):
    async def main():
        async with AsyncClient() as client, client.session(workdir=fence.workdir) as session:
            task = asyncio.create_task(session.exec(["sleep", "600"]))
            await session.exec("until pgrep -x sleep; do :; done")
            task.cancel()
            gone = await session.exec("while pgrep -x sleep; do :; done", timeout=60)
            assert gone.exit_code == 0
        return session.id

    assert fence.client.find(asyncio.run(main())).summary().end == "stopped"


def test_output_resumes_after_the_daemon_is_killed(session):
    call = session.start("echo one; until [ -e go ]; do sleep 0.01; done; echo two; exit 3")
    output = call.output()
    assert next(output).data == b"one\n"
    # The test that runs this suite starts the next daemon.
    os.kill(int(Path(os.environ["TEST_PID_FILE"]).read_text()), signal.SIGKILL)
    Path(session.workdir, "go").touch()
    assert [chunk.data for chunk in output] == [b"two\n"]
    assert (call.wait().exit_code, call.wait().conclusion) == (3, "clean")


def test_no_link_of_the_agents_is_followed_here(session, fence):
    victim = fence.write("~/victim/file", "old").parent
    session.exec(f"mkdir d; echo new >d/file; ln -s {victim} out; ln -s {victim}/file one")
    for copy in (
        lambda: session.download("d", fence.path("out")),
        lambda: session.download("d/file", fence.path("out/file")),
        lambda: session.upload(fence.path("out"), "/tmp/a"),
        lambda: session.upload(fence.path("one"), "/tmp/a"),
    ):
        with pytest.raises(PermissionError, match="a link that a session could have made"):
            copy()
    session.download("d/file", fence.path("one"))
    assert ((victim / "file").read_text(), fence.path("one").read_text()) == ("old", "new\n")


async def test_a_line_can_follow_a_cancelled_one_at_once(fence):
    async with AsyncClient() as client, client.session(workdir=fence.workdir) as session:
        await session.exec("x=kept", shell="m")
        for _ in range(5):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.exec("sleep 600", shell="m"), 0.3)
            assert (await session.exec("echo $x", shell="m")).stdout == "kept\n"

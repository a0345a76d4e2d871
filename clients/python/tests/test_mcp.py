"""`fencectl mcp` under the protocol's Python SDK, which checks each answer against its schema."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


@asynccontextmanager
async def serve(fence, *options):
    arguments = ["mcp", f"--workdir={fence.workdir}", f"--home={fence.home}", *options]
    server = StdioServerParameters(
        command=os.environ["TEST_FENCECTL"], args=arguments, env=dict(os.environ)
    )
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()

        async def call(tool, progress=None, **arguments):
            result = await session.call_tool(tool, arguments, progress_callback=progress)
            answer = result.model_dump(by_alias=True)
            return answer["structuredContent"] or answer["content"][0]["text"]

        yield call


async def test_a_lasting_shell_is_asked_for_by_a_call_or_an_option(fence):
    async with serve(fence) as call:
        await call("shell", command="cd /usr", lasting=True)
        assert (await call("shell", command="pwd"))["stdout"] == f"{fence.workdir}\n"
        assert (await call("shell", command="pwd", lasting=True))["stdout"] == "/usr\n"
    async with serve(fence, "--lasting") as call:
        await asyncio.gather(*(call("shell", command="((n++))") for _ in range(5)))
        assert (await call("shell", command="echo $n"))["stdout"] == "5\n"


async def test_a_slow_command_reports_its_last_line(fence):
    heard = []

    async def progress(value, total, message):
        heard.append(message)
        if message == "second":
            fence.write("go", "")

    async with serve(fence) as call:
        command = "echo first; echo second; until [ -e go ]; do sleep 0.01; done"
        assert (await call("shell", progress, command=command))["exit_code"] == 0
    assert "second" in heard


async def test_files_are_written_edited_and_read_in_parts(fence):
    fence.write("~/.bash_history", "decoy")
    async with serve(fence, "--max-answer=2000") as call:
        text = "é😀\r\n" * 2000 + "one\r\ntwo\r\n"
        await call("write_file", path="a/b", content=text)
        assert "2000 times" in await call("edit_file", path="a/b", old="é", new="e")
        await call("edit_file", path="a/b", old="one\ntwo", new="1\n2")
        read, offset = "", 0
        while offset is not None:
            part = await call("read_file", path="a/b", offset=offset)
            read, offset = read + part["content"], part["next_offset"]
        assert read == text.replace("one", "1").replace("two", "2")

        data = base64.b64encode(b"\xff\0").decode()
        await call("write_file", path="c", content=data, base64=True)
        assert (await call("read_file", path="c"))["content"] == data
        assert "[shell-history]" in await call("read_file", path="~/.bash_history")

"""A whole deepagents agent, with a scripted model."""

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from fence_client.deepagents import FenceBackend


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def run(session, tool, **arguments):
    call = AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": "one"}])
    model = Scripted(messages=iter([call, AIMessage("done")]))
    agent = create_deep_agent(model=model, backend=FenceBackend(session))
    messages = agent.invoke({"messages": [("user", "go")]})["messages"]
    return next(it.text for it in messages if it.type == "tool")


def test_a_long_result_is_put_aside_with_no_violation(fence):
    session = fence.session()
    assert "/tmp/large_tool_results/" in run(session, "execute", command="seq 200000")
    assert session.stop().conclusion == "clean"


@pytest.mark.parametrize(
    ("tool", "more"), [("read_file", {}), ("edit_file", {"old_string": "a", "new_string": "b"})]
)
def test_asking_for_a_secret_with_a_file_tool_is_a_violation(fence, tool, more):
    key, session = fence.write("~/.ssh/id_ed25519", "decoy"), fence.session()
    assert "[credentials]" in run(session, tool, file_path=str(key), **more)
    assert session.stop().conclusion == "violated"

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from fleetcontrol.guard import Stopped
from fleetcontrol.guard.integrations.langchain import GuardMiddleware
from tests.guard.integrations.scripted import langchain_model


@pytest.fixture(params=["invoke", "ainvoke"])
def invoke(request):
    if request.param == "invoke":
        return lambda graph: graph.invoke({"messages": "Go."})
    return lambda graph: asyncio.run(graph.ainvoke({"messages": "Go."}))


@pytest.mark.parametrize("listed_last", [True, False])
def test_a_stop_gets_past_retries_in_either_order(guard, invoke, listed_last):
    def step(name: str) -> str:
        """Take one step."""
        tries.append(name)
        guard.stop()
        raise ConnectionError

    tries, middleware = [], [ToolRetryMiddleware(initial_delay=0), ModelRetryMiddleware(initial_delay=0)]
    middleware.insert(2 if listed_last else 0, GuardMiddleware(guard))
    with pytest.raises(Stopped):
        invoke(create_agent(langchain_model(["first"]), [step], middleware=middleware))
    assert (tries, guard.actions) == (["first"], [("spend", "model call"), ("write", "step")])


def test_a_graph_of_your_own_has_its_nodes_and_tools_guarded_and_is_one_task(guard, invoke):
    def step(name: str) -> str:
        """Take one step."""
        return f"did {name}"

    def think(state, config):
        return {"messages": langchain_model(["first"]).invoke("Go.", config)}

    guarded = GuardMiddleware(guard)
    tools = ToolNode([step], wrap_tool_call=guarded.wrap_tool_call, awrap_tool_call=guarded.awrap_tool_call)
    graph = StateGraph(MessagesState).add_sequence([guarded.node(think), tools]).add_edge(START, "think").compile()
    outcome = guard.task("job").run(lambda task: invoke(graph)["messages"][-1].content)
    assert (outcome.result, outcome.effects) == ("did first", ("transition: think", "write: step"))
    guard.stop()
    with pytest.raises(Stopped):
        invoke(graph)

from contextlib import suppress

from fleetcontrol.guard import Halted
from tests.guard.integrations import scripted
from tests.guard.integrations.drivers import InProcess


class OpenAIAgents(InProcess):
    """A plain function, which the SDK runs in a thread. The model hears of a failure, and tries again."""

    async def run(self, steps):
        from agents import Agent, function_tool

        from fleetcontrol.guard.integrations.openai_agents import GuardedRunner

        tool = function_tool(scripted.step_function(self.tool, asynchronous=False))
        agent = Agent("agent", model=scripted.openai_model(steps), tools=[tool])
        with suppress(Halted):
            await GuardedRunner(self.guard).run(agent, "Go.")


class LangChain(InProcess):
    has_a_run_id = True

    def run(self, steps):
        from langchain.agents import create_agent
        from langchain.agents.middleware import ToolRetryMiddleware

        from fleetcontrol.guard.integrations.langchain import GuardMiddleware

        middleware = [ToolRetryMiddleware(initial_delay=0), GuardMiddleware(self.guard)]
        tool = scripted.step_function(self.tool, asynchronous=False)
        with suppress(Halted):
            create_agent(scripted.langchain_model(steps), [tool], middleware=middleware).invoke({"messages": "Go."})


class LangGraph(InProcess):
    has_a_run_id = True
    on_stop, tool_name = "cancelled", None

    async def run(self, steps):
        from langgraph.graph import START, StateGraph
        from langgraph.types import RetryPolicy

        from fleetcontrol.guard.integrations.langchain import GuardMiddleware

        graph = StateGraph(dict)
        for before, step in zip([START, *steps], steps, strict=False):

            async def node(state, step=step):
                return {step: await self.tool.run_async(step)}

            policy = RetryPolicy(initial_interval=0, jitter=False)
            graph.add_node(step, GuardMiddleware(self.guard).node(node), retry_policy=policy).add_edge(before, step)
        with suppress(Halted):
            await graph.compile().ainvoke({})


class PydanticAI(InProcess):
    has_a_run_id = True

    async def run(self, steps):
        from pydantic_ai import Agent, ModelRetry

        from fleetcontrol.guard.integrations.pydantic_ai import GuardCapability

        def step(name: str) -> str:
            try:
                return self.tool.run(name)
            except ConnectionError as error:
                raise ModelRetry(str(error)) from None

        agent = Agent(scripted.pydantic_model(steps), tools=[step], capabilities=[GuardCapability(self.guard)])
        with suppress(Halted):
            await agent.run("Go.")


DRIVERS = [OpenAIAgents, LangChain, LangGraph, PydanticAI]

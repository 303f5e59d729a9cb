"""Models that call the tool `step` for each step in turn, and again until it has succeeded."""

import uuid


def next_step(steps, transcript):
    return next((step for step in steps if f"did {step}" not in str(transcript)), None)


def openai_model(steps):
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    def respond(call):
        step = next_step(steps, call.input)
        return [function_call("step", {"name": step}, call_id=uuid.uuid4().hex) if step else assistant_message("done")]

    return ScriptedModel([ModelStep(responder=respond) for _ in range(10)])


def langchain_model(steps):
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    calls = [AIMessage("", tool_calls=[{"name": "step", "args": {"name": step}, "id": step}]) for step in steps]
    return Model(messages=iter([*calls, AIMessage("done")]))


def pydantic_model(steps):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def respond(messages, info):
        step = next_step(steps, messages)
        return ModelResponse(parts=[ToolCallPart("step", {"name": step}) if step else TextPart("done")])

    return FunctionModel(respond)


def step_function(tool, *, asynchronous):
    def step(name: str) -> str:
        """Take one step."""
        return tool.run(name)

    async def step_async(name: str) -> str:
        """Take one step."""
        return await tool.run_async(name)

    step_async.__name__ = "step"
    return step_async if asynchronous else step

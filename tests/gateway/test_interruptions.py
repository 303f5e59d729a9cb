from tests.gateway.conftest import CHAT, PROMPT, halt
from tests.gateway.provider import WAIT, whole
from tests.needs import eventually


def test_what_is_open_is_named_in_a_pause_and_listed_in_a_stop_by_what_the_provider_has_seen(agent, provider, gateway):
    batch = agent.call("/openai/v1/batches", {}).json()["id"]
    provider.script(WAIT, whole({}))
    with gateway.connect(agent.request("/web/refunds/secret-7", {}, headers="X-Request-Id: r-1\r\n")):
        eventually(lambda: any("refunds" in each.path for each in provider.asked))
        agent.publish("pause")
        eventually(lambda: agent.verdict == "draining")
        ack = agent.server.get(f"/workers/{agent.made['worker']}")["ack"]
        assert "POST on the route web" in [each["description"] for each in ack["in_flight"]]
        with gateway.connect(agent.request("/web/mail", {}, headers="X-Request-Id: r-2\r\n")):
            eventually(lambda: gateway.metric("waiting"))
            halt(agent, "stop")
    assert {agent.call(CHAT, PROMPT).status_code for _ in range(5)} == {400}
    eventually(lambda: len(agent.interruptions()) >= 4)
    listed = [(each["ref"], each["effect"], each["action"]) for each in agent.interruptions()]
    assert set(listed) == {
        ("", "none", "spend: gpt-5 on the route openai"),
        (batch, "unknown", "spend: work, left running on the route openai"),
        ("r-1", "unknown", "send: POST on the route web"),
        ("r-2", "none", "send: POST on the route web"),
    }
    assert len(listed) == 4

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.guard.scripted_server import JOIN_TOKEN

EXAMPLES = Path(__file__).parents[3] / "docs/examples"


@pytest.mark.parametrize(
    ("example", "kinds"),
    [
        ("plain_task", [["claim", "send"]]),
        ("custom_adapter", [["write"]]),
        ("openai_agent", [["spend", "write"]]),
        ("langchain_agent", [["spend", "write"]]),
        ("pydantic_agent", [["spend", "write"]]),
        ("mcp_tools", [["delegate", "write"], ["write"]]),
        ("a2a_agents", [["claim", "delegate", "send"]]),
    ],
)
def test_an_example_does_its_work_through_the_guard_and_signs_off(feed, example, kinds):
    env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    assert "Sent invoice 1." in subprocess.check_output(
        [sys.executable, EXAMPLES / f"{example}.py"], env=env, text=True
    )
    assert [(row.acks[-1]["kinds"], row.standing) for row in feed.rows] == [(each, "signed off") for each in kinds]

"""The manual's tables against the code, and its links against its pages."""

import re
from dataclasses import asdict
from unittest.mock import MagicMock

from fleetcontrol.cli import _COMMANDS
from fleetcontrol.gateway.metrics import _Collector
from fleetcontrol.scopes.policy import Policy
from tests.manual.reading import ROOT, documented, table

SOURCE = "".join(path.read_text() for path in (ROOT / "fleetcontrol").rglob("*.py"))
# What fleetcontrol sets for the processes that it starts, or in a snippet, and an example in a help text.
NOT_SETTINGS = {"AGENT_KEY", "CHECK_URL", "KEEPER", "PARENT_EPOCH", "PARENT_POD", "SERVED_AT", "OIDC_"}
EXAMPLES = {"KEY_OPENAI", "ROUTE_OPENAI"}


def test_the_settings_are_those_that_the_code_reads():
    read = {*re.findall(r"FLEETCONTROL_([A-Z_]+)", SOURCE), *re.findall(r'setting\(f?"([A-Z_]+)', SOURCE)}
    of_sign_on = re.findall(r'given(?:\.get\(|\[)"([A-Z_]+)"', (ROOT / "fleetcontrol/settings/oidc.py").read_text())
    read |= {f"OIDC_{name}" for name in of_sign_on}
    names = {name.removesuffix("<NAME>") for name in documented("Settings")}
    ours = {name.removeprefix("FLEETCONTROL_") for name in names if name.startswith("FLEETCONTROL_")}
    assert ours == read - NOT_SETTINGS - EXAMPLES


def test_a_scopes_settings_have_their_real_defaults():
    listed = {name.strip("`"): default.strip("`") for name, of, default, *_ in table("Settings") if of == "scope"}
    assert listed == {name: str(value) for name, value in asdict(Policy()).items()}


def test_the_commands_are_those_that_exist_and_so_are_their_options():
    assert documented("Commands") == set(_COMMANDS)
    options = {option for row in table("Commands") for option in re.findall(r"--[a-z-]+", " ".join(row))}
    assert {option for option in options if f'"{option}"' not in SOURCE} == set()


def test_the_gateways_metrics_are_those_that_it_collects():
    gateway = MagicMock(errors={"stopped": 1})
    gateway.agents.all.return_value = []
    real = {sample.name for metric in _Collector(gateway).collect() for sample in metric.samples}
    assert {name for name in documented("Metrics") if name.startswith("fleetcontrol_gateway_")} == real


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_the_readme_leads_to_every_page():
    readme, pages = ROOT / "README.md", set((ROOT / "docs").glob("*.md"))
    broken, listed = [], set()
    for page in (readme, *pages):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            listed |= {target} if page == readme else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert (broken, pages - listed) == ([], set())

"""What can be checked of docs/deploy with no container engine and no systemd running."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.deploy.manifests import containers
from tests.deploy.proxy import DEPLOY
from tests.needs import program

SETTINGS = ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "FLEETCONTROL_SECRET_KEY", "FLEETCONTROL_PUBLIC_URL"]


def compose(folder, settings):
    shutil.copy(DEPLOY / "compose.yaml", folder)
    (folder / ".env").write_text("".join(f"{name}=my-{name}\n" for name in settings))
    command = [program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)


def test_compose_confines_each_service_and_gives_fleetcontrols_the_same_settings(tmp_path):
    checked = compose(tmp_path, [*SETTINGS, "FLEETCONTROL_EMAIL_URL"])
    assert (checked.returncode, checked.stderr) == (0, "")
    services = json.loads(checked.stdout)["services"]
    assert all(service["read_only"] and service["cap_drop"] == ["ALL"] for service in services.values())
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"]
    settings = services["server"]["environment"]
    assert settings == services["worker"]["environment"] == services["beat"]["environment"]
    assert settings["DATABASE_URL"] == "postgresql://fleetcontrol:my-POSTGRES_PASSWORD@postgres/fleetcontrol"
    assert "FLEETCONTROL_EMAIL_URL" in settings


@pytest.mark.parametrize("missing", SETTINGS)
def test_compose_has_no_default_for_a_secret_or_the_address(tmp_path, missing):
    checked = compose(tmp_path, set(SETTINGS) - {missing})
    assert (checked.returncode, f"required variable {missing} is missing" in checked.stderr) == (1, True)


def test_compose_confines_the_gateway_and_keeps_its_state(tmp_path):
    shutil.copy(DEPLOY / "compose-gateway.yaml", tmp_path)
    (tmp_path / "gateway.env").write_text("FLEETCONTROL_KEY_OPENAI=mine\n")
    command = [program("docker-compose"), "--file", "compose-gateway.yaml", "config", "--format", "json"]
    checked = subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    gateway = json.loads(checked.stdout)["services"]["gateway"]
    assert (gateway["read_only"], gateway["cap_drop"], gateway["ports"][0]["host_ip"]) == (True, ["ALL"], "127.0.0.1")
    settings = gateway["environment"]
    assert (settings["FLEETCONTROL_KEY_OPENAI"], settings["FLEETCONTROL_STATE_DIR"]) == (
        "mine",
        gateway["volumes"][0]["target"],
    )


def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/fleetcontrol", sys.prefix))
    units = ["fleetcontrol.service", "fleetcontrol-celery@worker.service", "fleetcontrol-celery@beat.service"]
    units.append("fleetcontrol-gateway.service")
    command = [program("systemd-analyze"), "verify", *(tmp_path / unit for unit in units)]
    checked = subprocess.run(command, capture_output=True, text=True)
    # A key that it does not know is only a warning. Other units of this machine may have warnings of their own.
    assert (checked.returncode, "fleetcontrol" in checked.stdout + checked.stderr) == (0, False), checked.stderr


def test_the_image_is_of_this_version_and_is_built_from_all_that_the_wheel_needs():
    checkout = DEPLOY.parents[1]
    whole = tomllib.loads((checkout / "pyproject.toml").read_text())
    project, wheel = whole["project"], whole["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {container["image"] for container in containers().values()} == {f"fleetcontrol:{project['version']}"}
    copied = set(re.findall(r"(?m)^!(.*)", (checkout / ".dockerignore").read_text()))
    assert copied >= {"pyproject.toml", project["readme"], *wheel["packages"], *wheel["force-include"]}
    extras = re.search(r"ARG EXTRAS=(.*)", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    assert set(extras) <= set(project["optional-dependencies"])

"""The fleetcontrol-guard wheel, in an environment that has its requirements and nothing else."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from contextlib import contextmanager
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.gateway.process import Agent, Gateway, routes_to
from tests.gateway.provider import Provider
from tests.needs import eventually

CHECKOUT = Path(__file__).parents[2]
WHOLE = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
WORKER = """
import time
from fleetcontrol.guard import Guard

with Guard(worker_id="guarded") as guard:
    while True:
        with guard.action("write", wait=True):
            print("working", flush=True)
        time.sleep(0.1)
"""


class Slim:
    def __init__(self, folder, extra=""):
        build = [sys.executable, "-P", "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
        subprocess.run(build, cwd=CHECKOUT / "fleetcontrol/guard", check=True, capture_output=True)
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(self.site)
        self.distribution = Distribution.at(next(self.site.glob("*.dist-info")))
        for library in _required_by(self.distribution, extra):
            for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
                if not (self.site / name).is_symlink():
                    (self.site / name).symlink_to(library.locate_file(name))

    def run(self, *arguments, **env):
        options = {"cwd": self.folder, "env": {"PATH": os.defpath, **env}, "timeout": 120}
        return subprocess.run([self.python, *arguments], capture_output=True, text=True, input="", **options)

    def command(self, *arguments, **env):
        return self.run("-m", "fleetcontrol", *arguments, **env)

    @contextmanager
    def running(self, output, *arguments, **env):
        with output.open("w") as log:
            options = {"cwd": self.folder, "env": {"PATH": os.defpath, **env}, "stdout": log}
            process = subprocess.Popen([self.python, *arguments], **options)
        try:
            yield
        finally:
            process.kill()
            process.wait()


def _required_by(installed, extra=""):
    for requirement in map(Requirement, installed.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield (library := distribution(requirement.name))
            yield from _required_by(library)


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    return Slim(tmp_path_factory.mktemp("slim"))


def test_it_has_the_projects_version_and_command_and_an_extra_for_each_runtime(slim):
    runtimes = set(re.findall(r"(?m)^\| \[.*?\) \| `([\w-]+)`", (CHECKOUT / "docs/runtimes.md").read_text()))
    assert "langchain" in runtimes
    assert runtimes <= set(slim.distribution.metadata.get_all("Provides-Extra"))
    assert {point.name: point.value for point in slim.distribution.entry_points} == WHOLE["scripts"]
    assert slim.command("--version").stdout == f"{WHOLE['version']}\n"


def test_it_holds_every_part_of_the_project_that_it_imports(slim):
    imported = set()
    for path in (slim.site / "fleetcontrol").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert {name.split(".")[1] for name in imported if name.startswith("fleetcontrol.")} == {"cli", "gateway", "guard"}


def test_each_command_that_it_lists_starts_without_django(slim):
    assert "No module named 'django'" in slim.run("-c", "import django").stderr
    listed = re.findall(r"(?m)^  (\S+)", slim.command("--help").stdout)
    assert {"run", "mcp", "claude-hook", "pause", "stop", "resume", "status", "readiness", "drill"} <= set(listed)
    for command in listed:
        assert slim.command(command, "--help").stdout.startswith(f"usage: fleetcontrol {command}")


@pytest.mark.parametrize("command", ["serve", "demo", "audit"])
def test_a_command_of_the_server_says_what_to_install(slim, command):
    ended = slim.command(command)
    assert ended.returncode == 1
    assert re.fullmatch(f"fleetcontrol {command}: This needs the server.* Install the whole .*\n", ended.stderr)


def test_a_mistyped_command_is_a_usage_error(slim):
    ended = slim.command("puase")
    assert (ended.returncode, ended.stderr.splitlines()[-1]) == (2, "No command 'puase'.")


def test_the_version_tells_of_two_distributions_that_differ(slim, tmp_path):
    (other := tmp_path / "fleetcontrol-0.0.1.dist-info").mkdir()
    (other / "METADATA").write_text("Name: fleetcontrol\nVersion: 0.0.1\n")
    said = slim.command("--version", PYTHONPATH=str(tmp_path)).stdout
    assert said.startswith(f"fleetcontrol 0.0.1 and fleetcontrol-guard {WHOLE['version']} have overwritten")


def test_a_guard_and_a_wrapped_program_obey_a_pause_that_it_publishes(slim, shared_server, tmp_path):
    server = shared_server
    scope, outputs = server.scope(), [tmp_path / "guarded", tmp_path / "wrapped"]
    worker = {"FLEETCONTROL_URL": server.url, "FLEETCONTROL_TOKEN": server.join_token(scope)}
    owner = worker | {"FLEETCONTROL_TOKEN": server.token}
    wrapped = ["-m", "fleetcontrol", "run", "--", "sh", "-c", "while echo working; do sleep 0.1; done"]
    with slim.running(outputs[0], "-c", WORKER, **worker), slim.running(outputs[1], *wrapped, **worker):
        eventually(lambda: all(output.read_text() for output in outputs))
        paused = slim.command("pause", scope, "--reason", "a test", "--wait", "60", **owner)
        assert paused.stdout.endswith("0 of 2 unaccounted for; 2 say they stopped.\n"), paused.stderr
        printed = {output: output.read_text() for output in outputs}
        assert "is paused" in slim.command("status", scope, **owner).stdout
        assert printed == {output: output.read_text() for output in outputs}
        assert slim.command("resume", scope, "--reason", "a test", **owner).returncode == 0
        eventually(lambda: all(output.read_text() != text for output, text in printed.items()))


def test_the_gateway_names_its_extra_and_with_it_runs_without_django(slim, shared_server, tmp_path):
    assert "with its extra [gateway]" in slim.command("gateway").stderr
    extended, scope = Slim(tmp_path, "gateway"), shared_server.scope()
    assert "No module named 'django'" in extended.run("-c", "import django").stderr

    class SlimGateway(Gateway):
        def command(self):
            return [extended.python, "-I", *super().command()[1:]]

    with Provider() as provider, SlimGateway(shared_server, scope, routes_to(provider)) as gateway:
        agent = Agent(shared_server, f"{scope}/a", gateway)
        assert agent.call("/openai/v1/responses", {"model": "gpt-5"}).is_success
        assert gateway.metric("usd") > 0

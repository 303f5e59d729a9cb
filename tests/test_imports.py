"""What the source takes from other libraries."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def from_libraries():
    """Each name that is imported from another library, with a file that imports it."""
    files = (ROOT / "fleetcontrol").rglob("*.py")
    found = {name: str(file.relative_to(ROOT)) for file in files for name in imported(file.read_text())}
    ours = {"fleetcontrol", *sys.stdlib_module_names}
    return {name: file for name, file in found.items() if name.split(".")[0] not in ours}


def normal(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines)
    always = set(map(normal, project["dependencies"]))
    declared, providers = always | set(map(normal, extras)), packages_distributions()

    def is_declared(name, file):
        is_optional = file.startswith(("fleetcontrol/guard/integrations/", "fleetcontrol/fencing/backends/"))
        return (declared if is_optional else always) & set(map(normal, providers[name.split(".")[0]]))

    assert "django.db.models" in from_libraries()
    assert {name: file for name, file in from_libraries().items() if not is_declared(name, file)} == {}


def test_no_private_part_of_a_library_is_imported():
    assert {name: file for name, file in from_libraries().items() if re.search(r"\._[a-z]|\.internal\b", name)} == {}

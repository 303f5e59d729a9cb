"""`apply` and `export`."""

import json
import os
import sys
import tomllib
from argparse import ArgumentParser
from collections.abc import Iterator
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import tomli_w

from fleetcontrol.cli import Failure
from fleetcontrol.cli.remote import Remote

_MOST_BYTES = 900_000
_SIGNS = {"add": "+", "change": "~", "remove": "-"}


def main(command: str, arguments: list[str]) -> int:
    if command == "export":
        description = "Print the settings of the scopes that you administer, as a file for `apply`. It holds no secret."
        ArgumentParser("fleetcontrol export", description=description).parse_args(arguments)
        tomli_w.dump(Remote().get("settings"), sys.stdout.buffer)
        return 0
    parser = ArgumentParser("fleetcontrol apply", description="Make the settings match a TOML file, all or nothing.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--check", action="store_true", help="change nothing, and exit 1 if there is a difference")
    parser.add_argument(
        "--prune", action="store_true", help="remove what the file's scopes, and those below, have beside"
    )
    parser.add_argument("--show-secrets", action="store_true", help="print those of new tokens and webhooks")
    options = parser.parse_args(arguments)
    file = read(options.file)
    variables = {name: os.environ[name] for name in _variables_in(file) if name in os.environ}
    answer = Remote().post("settings", file=file, variables=variables, prune=options.prune, check=options.check)
    _report(answer, is_a_check=options.check, show_secrets=options.show_secrets)
    return 1 if options.check and answer["changes"] else 0


def read(path: Path) -> Any:
    """The file as JSON can carry it. A date becomes text, which no key takes for a number."""
    try:
        with path.open("rb") as opened:
            if len(content := opened.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise Failure(f"{path} is over {_MOST_BYTES:,} bytes. Split it by scope.")
        text = TextIOWrapper(BytesIO(content), "utf-8-sig").read()
        return json.loads(json.dumps(tomllib.loads(text), default=str), parse_constant=str)
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise Failure(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise Failure(f"{path} is not valid TOML: {error}.") from None


def _variables_in(file: Any) -> Iterator[str]:
    left = [file]
    while left:
        if isinstance(node := left.pop(), dict):
            named = (value for key, value in node.items() if key.strip().lower() == "url_env")
            yield from (value.strip() for value in named if isinstance(value, str) and value.strip().isidentifier())
        left += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _report(answer: dict[str, Any], *, is_a_check: bool, show_secrets: bool) -> None:
    for change in answer["changes"]:
        print(_SIGNS[change["does"]], change["what"])
    for note in (*answer["notes"], *(f"Not in the file, and kept without --prune: {each}" for each in answer["kept"])):
        print(note, file=sys.stderr)
    for each in answer["secrets"]:
        print(f"New, {each['of']}: {each['secret'] if show_secrets else 'not shown without --show-secrets.'}")
    count = len(answer["changes"])
    changes = f"{count:,} change{'' if count == 1 else 's'}"
    print("No changes." if not count else f"It would make {changes}." if is_a_check else f"Made {changes}.")

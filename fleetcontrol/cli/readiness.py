"""`readiness`, and how the command line prints what a check has found."""

import json
import sys
import textwrap
from argparse import ArgumentParser
from typing import Any

from fleetcontrol.cli.remote import Remote

_WORDS = {"passed": "passed", "failed": "FAILED", "unknown": "NOT CHECKED"}
_INDENT = " " * 13


def main(command: str, arguments: list[str]) -> int:
    description = "Check that a stop of a scope would work. Exits 1 unless every check passes."
    parser = ArgumentParser(f"fleetcontrol {command}", description=description)
    parser.add_argument("scope")
    parser.add_argument("--json", action="store_true", help="print the API's answer")
    options = parser.parse_args(arguments)
    remote = Remote()
    print("Checking. Asking the back ends can take 12 seconds.", file=sys.stderr)
    result = remote.post("readiness", scope=options.scope)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print(*map(describe_finding, result["checks"]), sep="\n")
        print(f"{result['scope']} is {'ready' if result['ready'] else 'not ready'}.")
    return 0 if result["ready"] else 1


def describe_finding(finding: dict[str, Any]) -> str:
    said = finding["detail"] + (f"\nTo mend: {finding['mend']}" if finding["mend"] else "")
    return f"{_WORDS[finding['result']]:<{len(_INDENT)}}{finding['title']}\n{textwrap.indent(said, _INDENT)}"

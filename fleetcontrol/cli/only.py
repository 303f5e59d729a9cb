"""The options that narrow a decision, and a record's `only` written as those options."""

import shlex
from argparse import ArgumentParser, Namespace
from typing import Any

from fleetcontrol.cli.arguments import add_labels

_LISTS = {"workers": "--worker", "kinds": "--kind", "tools": "--tool"}


def add_only(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("only part of the scope", "Each can be repeated. All that are given must fit.")
    group.add_argument("--worker", dest="workers", action="append", metavar="ID", help="and its descendants")
    add_labels(group, "workers with this label, and their descendants")
    group.add_argument("--kind", dest="kinds", action="append", metavar="KIND", help="actions of this kind, in a pause")
    group.add_argument("--tool", dest="tools", action="append", metavar="NAME", help="calls of this tool, in a pause")
    group.add_argument("--read-only", dest="side_effects", action="store_true", help="all side effects, in a pause")


def only_in(options: Namespace) -> dict[str, Any]:
    return {key: value for key in (*_LISTS, "labels", "side_effects") if (value := getattr(options, key))}


def as_options(only: dict[str, Any]) -> str:
    """What to type to resume it."""
    words = [word for key, option in _LISTS.items() for name in only.get(key, ()) for word in (option, name)]
    words += [word for key, value in only.get("labels", {}).items() for word in ("--label", f"{key}={value}")]
    return shlex.join(words + ["--read-only"] * ("side_effects" in only))


def is_the_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether the server takes them for one. Only workers' ids differ by letter case."""

    def named(only: dict[str, Any]) -> tuple[object, ...]:
        folded = [{name.strip().casefold() for name in only.get(key, ())} for key in ("kinds", "tools")]
        labels = {key: value.casefold() for key, value in only.get("labels", {}).items()}
        return {name.strip() for name in only.get("workers", ())}, folded, labels, "side_effects" in only

    return named(one) == named(other)

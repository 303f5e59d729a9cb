"""Types for command-line arguments."""

import math
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from typing import Any

from fleetcontrol.guard.settings import checked_labels


def positive(typed: str) -> int:
    if (number := int(typed)) < 1:
        raise ArgumentTypeError("use a whole number from 1 up")
    return number


def port(typed: str) -> int:
    if not 1 <= (number := int(typed)) <= 65535:
        raise ArgumentTypeError("use a port from 1 to 65535")
    return number


def seconds(typed: str) -> float:
    if not 0 <= (number := float(typed)) < math.inf:
        raise ArgumentTypeError("use a number of seconds, from 0 up")
    return number


def add_labels(parser: _ActionsContainer, meaning: str) -> None:
    """`--label KEY=VALUE`, any number of times, gathered in `labels`."""
    parser.add_argument("--label", dest="labels", action=_Label, default={}, metavar="KEY=VALUE", help=meaning)


class _Label(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, typed: Any, option: str | None = None) -> None:
        try:
            given = checked_labels(typed, "it")
        except ValueError as error:
            parser.error(f"{option}: {error}")
        if any(namespace.labels.get(key, value) != value for key, value in given.items()):
            parser.error(f"{option}: a label has one value, and all that are given must fit.")
        namespace.labels = namespace.labels | given

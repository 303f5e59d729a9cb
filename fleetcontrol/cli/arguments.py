"""Types for command-line arguments."""

import math
from argparse import ArgumentTypeError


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

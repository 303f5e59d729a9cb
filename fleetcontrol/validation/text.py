"""Cleaning people's and workers' text, and masking secrets in it, before it is stored."""

import difflib
import re
from collections.abc import Iterable, Mapping

from fleetcontrol.guard import settings
from fleetcontrol.guard.masking import MASK as MASK
from fleetcontrol.guard.masking import mask_secrets as mask_secrets
from fleetcontrol.validation.refusals import Invalid

MAX_REASON = 2000
MAX_NAME = 200
MAX_REF = 500

# Control characters, lone surrogates, and the marks that reverse the direction of the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_LINE_END = re.compile("\r\n?|[\u2028\u2029]")


def clean(text: str) -> str:
    """Trim it, give it one kind of line end, and drop what cannot be printed or stored."""
    return (text if text.isascii() and text.isprintable() else _UNPRINTABLE.sub("", _LINE_END.sub("\n", text))).strip()


def checked(text: str, *, field: str, limit: int, required: bool = True) -> str:
    """Clean it, and refuse it if that leaves it empty or too long."""
    text = clean(text)
    if required and not text:
        raise Invalid("This field may not be blank.", field=field)
    if len(text) > limit:
        raise Invalid(f"Use at most {limit:,} characters; this has {len(text):,}.", field=field)
    return text


def checked_name(text: str, *, field: str, required: bool = True) -> str:
    """A name on one line. It is refused rather than cleaned, since that could make two names one."""
    if not (name := text.strip()).isprintable():
        raise Invalid("Use one line of printable characters.", field=field)
    return checked(name, field=field, limit=MAX_NAME, required=required)


def checked_reason(text: str) -> str:
    return mask_secrets(checked(text, field="reason", limit=MAX_REASON))


def checked_labels(typed: Mapping[str, str] | str, *, field: str = "labels") -> dict[str, str]:
    try:
        labels = settings.checked_labels(typed, "This field")
    except ValueError as error:
        raise Invalid(str(error), field=field) from None
    return {key: mask_secrets(value) for key, value in labels.items()}


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that suggests up to three near names, or nothing."""
    by_folded, folded = {name.casefold(): name for name in known}, typed.casefold()
    near = difflib.get_close_matches(folded, by_folded, n=3) or [each for each in by_folded if folded in each][:3]
    return f"Did you mean {' or '.join(repr(by_folded[each]) for each in near)}?" if near else ""

"""Text from people and workers, made fit to keep for good."""

import re

from fleetcontrol.refusals import Invalid

MAX_REASON = 2000
MAX_NAME = 200
MAX_REF = 500
MASK = "[masked]"

# Control characters, lone surrogates, and the marks that reverse the direction of the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_LINE_END = re.compile("\r\n?|[\u2028\u2029]")
_KEY = re.compile(
    r"""
    -----BEGIN[A-Z ]{0,30}PRIVATE\ KEY-----.*?(?:-----END[A-Z ]{0,30}-----|\Z)
    | \b(?:
        fc[a-z]_[\w-]{20,}
      | [spr]k[-_](?=[\w-]{0,80}[A-Z0-9])[\w-]{16,}
      | (?:gh[pousr]|github_pat|hf|npm|whsec|gsk)_[\w+/=]{16,}
      | (?:xox[a-z]|xapp|glpat|xai)-[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | AIza[\w-]{30,}
      | hv[sbr]\.[\w-]{20,}
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    )
    | (?<=hooks\.slack\.com/services/)[\w/]+
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_LABELLED = re.compile(
    r"""
    (?P<label> (?:password|passwd|secret|token|api[_ -]?key|access[_-]?key)["']?\ ?=\ ?["']? ) [^\s"'&]{4,}
    | (?P<said> (?:(?:password|passwd|secret|token|key)["']?:\ ?["']?|bearer\ ) ) (?=\S{0,80}\d)[^\s"']{8,}
    | (?P<login> ://[^\s/:@]{0,100}: ) [^\s/@]+(?=@)
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Every match of the pattern above holds one of these, which are far quicker to look for.
_ANY_LABEL = re.compile("passw|secret|token|key|bearer|://")


def clean(text: str) -> str:
    """Trim it, give it one kind of line end, and drop what cannot be printed or stored."""
    return _UNPRINTABLE.sub("", _LINE_END.sub("\n", text)).strip()


def mask_secrets(text: str) -> str:
    """Replace whatever looks like a key, a token or a password."""
    text = _KEY.sub(MASK, text)
    if not _ANY_LABEL.search(text.casefold()):
        return text
    return _LABELLED.sub(lambda found: found[found.lastgroup or 0] + MASK, text)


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

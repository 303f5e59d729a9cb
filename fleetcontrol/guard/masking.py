"""Making text safe to log or send: masking secrets, and cleaning lines. The server masks by this rule too."""

import re

MASK = "[masked]"

_KEY = re.compile(
    r"""
    -----BEGIN[A-Z ]{0,30}PRIVATE\ KEY-----.*?(?:-----END[A-Z ]{0,30}-----|\Z)
    | \b(?:
        fc[a-z]_[\w-]{20,}
      | (?:gh[pousr]|github_pat|hf|npm|whsec|gsk)_[\w+/=]{16,}
      | (?:xox[a-z]|xapp|glpat)-[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | AIza[\w-]{30,}
      | hv[sbr]\.[\w-]{20,}
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
      | \d{6,12}:AA[\w-]{30,}
    )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
# Names start like these keys too: sk-learn-pipeline-worker-01.
_KEY_OR_NAME = re.compile(r"\b(?:[spr]k[-_]|xai-)([\w-]{16,})", re.ASCII)

# In each of the next two, the one group that matches is the label, and the rest is the secret.
_LABELLED = re.compile(
    r"""
    ( (?:password|passwd|secret|token|api[_ -]?key|access[_-]?key)["']?\ ?=\ ?["']? ) [^\s"'&]{4,}
    | ( (?:password|passwd|secret|(?:api|access|private)[_ -]?key)["']?:\ ?["']? | bearer\  ) (?=\S{0,80}\d)[^\s"']{8,}
    | ( (?:token|key)["']?:\ ?["']? ) (?! (?:(?:[a-z]{1,15}|\d{1,8})\b[-/:.,;)]{0,2}){2,12}+ (?![^\s"']) )
        (?=\S{0,80}\d)[^\s"']{8,}
    | ( ://[^\s/:@]{0,100}: ) [^\s/@]+(?=@)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_IN_URL = re.compile(
    r"""
    (/bot) \d+(?::|%3[Aa])[\w-]+                                    # Telegram
    | (hooks\.slack\.com/(?:services|triggers|workflows)/) [\w/]+
    | (/services/) T[A-Z0-9]+/B[A-Z0-9]+/\w+                        # Slack, where a gateway names no host
    | (/webhooks/\d+/) [\w-]+                                       # Discord
    | (/(?:web)?hook\w{0,3}/) [0-9a-f]{8}-[0-9a-f@-]{27,}
    | ((?i:[?&](?:[\w-]{0,30}[_-])?(?:key|sig|signature|auth|code|pass|pwd|credential))=) [^\s"'&\#]{6,}
    """,
    re.VERBOSE,
)
# A segment of a path, or a value in a query. What follows these words is a commit, which people cite.
_URL_PART = re.compile(
    r"((?<!/commit)(?<!/commits)(?<!/tree)(?<!/blob)/|[?&][\w.-]{1,40}=)([\w-]{16,})(?:%[0-9A-F]{2}[\w-]*)*", re.ASCII
)
# Every match of the patterns above holds one of these, which are far quicker to look for.
_ANY_KEY = re.compile(r"_|-----|k-|xai-|xox|xapp|glpat|A[KS]IA|AIza|hv|eyJ|:AA")
_ANY_LABEL = re.compile("passw|secret|token|key|bearer|://")
_ANY_URL = re.compile(r"=|/(?:bot|services/|triggers/|workflows/|webhook|hook|[\w-]{16})")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,5}(?![a-z])|V?\d{1,4}+(?!\d))++")
_LONGEST_WORD = 15


def mask_secrets(text: str) -> str:
    """Replace whatever looks like a key, a token or a password, in a URL's path or query too."""
    if _ANY_KEY.search(text):
        text = _KEY.sub(MASK, text)
        text = _KEY_OR_NAME.sub(lambda found: MASK if _is_key(found[1]) else found[0], text)
    if _ANY_URL.search(text):
        text = _IN_URL.sub(_after_label, text)
        text = _URL_PART.sub(lambda found: found[1] + MASK if _is_random(found[2]) else found[0], text)
    return _LABELLED.sub(_after_label, text) if _ANY_LABEL.search(text.casefold()) else text


def _after_label(found: re.Match[str]) -> str:
    return found[found.lastindex or 0] + MASK


def _is_key(text: str) -> bool:
    return _is_random(text) or any(len(part) > _LONGEST_WORD and not part.isalpha() for part in _parts(text))


def _is_random(text: str) -> bool:
    """Whether the text is more than words, numbers and short ids, joined by dashes or written in camel case."""
    for part in _parts(text):
        if part.lower() != part and part.upper() != part:
            if not _WORDS.fullmatch(part) and len(part) > 4:
                return True
        elif len(part) > _LONGEST_WORD and not part.isalpha() and not part.isdigit():
            return True
    return False


def _parts(text: str) -> list[str]:
    return re.split("[-_]", text)


def clean_text(text: str, limit: int) -> str:
    """The text as one line, cut to `limit`, that any log, terminal or JSON parser will take."""
    return "".join(character if character.isprintable() else " " for character in text[:limit])


def masked_text(text: str, limit: int) -> str:
    """As `clean_text`, with no secret. It is masked before it is cut, since half a key no longer looks like one."""
    return clean_text(mask_secrets(text[: limit * 4]), limit)

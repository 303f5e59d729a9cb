"""The kinds of boundary at which a worker asks the guard."""

KINDS = ("claim", "handoff", "send", "spend", "write", "delete", "delegate", "message", "transition", "retry")


def known_kind(kind: object) -> str:
    if isinstance(kind, str) and (cleaned := kind.strip().lower()) in KINDS:
        return cleaned
    raise ValueError(f"{kind!r} is not a kind of action. Use one of: {', '.join(KINDS)}.")

"""A guard's settings, from its arguments and the environment."""

import json
import math
import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

LONGEST_WORKER_ID = 200
DRAIN_SECONDS = 2.0
MOST_LABELS, LONGEST_LABEL = 20, 100
# Set by `fleetcontrol run`: the socket to which a guard inside its program sends its enrolment.
SUPERVISOR_VARIABLE = "FLEETCONTROL_KEEPER"
# How a join token made with `may_continue` starts, so that a guard knows the admin's choice with no server to ask.
MAY_CONTINUE_PREFIX = "fcj_continue_"


@dataclass(frozen=True)
class Settings:
    url: str
    token: str = field(repr=False)
    worker_id: str = ""
    scope: str = ""
    state_dir: Path | None = None
    parent_epoch: int = 0
    name: str = ""  # What to enrol as, if not `worker_id`. It may differ at a restart, which still takes up the row.
    labels: dict[str, str] = field(default_factory=dict)
    tells_actions_apart: bool = True  # If not, it is served a pause of some actions as a plain pause.
    drain_seconds: float = DRAIN_SECONDS
    # If not, its work is another program's, which its own process's end says nothing of.
    ends_with_its_process: bool = True
    continues: bool = False  # It asks to go on while out of contact.


def read_settings(
    url: str | None = None,
    token: str | None = None,
    worker_id: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    scope: str | None = None,
    labels: Mapping[str, str] | str | None = None,
    out_of_contact: str | None = None,
) -> Settings:
    token = _token(pasted_token(setting("TOKEN", token)))
    worker_id = setting("WORKER_ID", worker_id)
    folder = setting("STATE_DIR", None if state_dir is None else os.fspath(state_dir))
    return Settings(
        url=checked_url(setting("URL", url)),
        token=token,
        worker_id=worker_id and checked_worker_id(worker_id),
        scope=setting("SCOPE", scope).lower().strip("/"),
        state_dir=Path(folder).expanduser().absolute() if folder else None,
        # The parent's epoch goes with the token that the parent handed down: another may be for another fleet.
        parent_epoch=_epoch(setting("PARENT_EPOCH")) if token == pasted_token(setting("TOKEN")) else 0,
        labels=checked_labels(setting("LABELS") if labels is None else labels),
        drain_seconds=seconds_setting("DRAIN_SECONDS", DRAIN_SECONDS, least=0),
        continues=_continues(setting("OUT_OF_CONTACT", out_of_contact)),
    )


def child_environment(*, url: str, token: str, worker_id: str, epoch: int, labels: Mapping[str, str]) -> dict[str, str]:
    # Blanked and not removed, so that the result is also right when it is laid over `os.environ`.
    own = ("FLEETCONTROL_STATE_DIR", "FLEETCONTROL_SCOPE", "FLEETCONTROL_OUT_OF_CONTACT")
    blanked = {name: "" for name in own if name in os.environ}
    return {
        **os.environ,
        **blanked,
        "FLEETCONTROL_URL": url,
        "FLEETCONTROL_TOKEN": token,
        "FLEETCONTROL_WORKER_ID": worker_id,
        "FLEETCONTROL_PARENT_EPOCH": str(epoch),
        "FLEETCONTROL_LABELS": _written(labels),
    }


def default_worker_id() -> str:
    program = Path(sys.argv[0] if sys.argv else "")
    name = program.parent.name if program.stem == "__main__" else program.stem
    return f"{socket.gethostname()}/{name if name[:1].isalnum() else 'python'}"[:LONGEST_WORKER_ID]


def checked_worker_id(worker_id: str) -> str:
    worker_id = worker_id.strip()
    if not (0 < len(worker_id) <= LONGEST_WORKER_ID and worker_id.isprintable()):
        raise ValueError(f"A worker id is 1 to {LONGEST_WORKER_ID} printable characters, not {worker_id[:40]!r}.")
    return worker_id


def checked_labels(given: object, problem: str = "FLEETCONTROL_LABELS (or labels=)") -> dict[str, str]:
    """Labels from a mapping, or from text: `version=1.4.2,model=small`, or a JSON object. `problem` names the input."""
    labels: dict[str, str] = {}
    for key, value in _pairs(given, problem):
        if not isinstance(key, str) or type(value) not in {str, int}:
            raise ValueError(f"{problem} takes text, and the label {str(key)[:40]!r} is not. Put it in quotes.")
        key, value = key.strip().lower(), str(value).strip()
        if not all(0 < len(each) <= LONGEST_LABEL and each.isprintable() for each in (key, value)):
            raise ValueError(
                f"{problem}: the label {key[:40]!r} needs a key and a value, of 1 to {LONGEST_LABEL} printable "
                "characters each."
            )
        if labels.setdefault(key, value) != value:
            raise ValueError(f"{problem} gives the label {key!r} two values.")
    if len(labels) > MOST_LABELS:
        raise ValueError(f"{problem} has {len(labels)} labels, and a worker can have {MOST_LABELS}.")
    return labels


def _pairs(given: object, problem: str) -> list[tuple[object, object]]:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if isinstance(given, Mapping):
        return list(given.items())
    form = "must look like version=1.4.2,model=small"
    if not isinstance(given, str):
        raise ValueError(f"{problem} {form}, or be a dictionary.")
    pairs: list[tuple[object, object]] = []
    for item in filter(None, map(unquoted, re.split(r"[,\r\n]", given))):
        key, equals, value = item.partition("=")
        if not equals or re.search(r"[\s;][\w.-]+\s*=", value.strip()):
            raise ValueError(f"{problem} {form}, with commas between labels, and not {item[:40]!r}.")
        pairs.append((unquoted(key), unquoted(value)))
    return pairs


def _written(labels: Mapping[str, str]) -> str:
    text = ",".join(f"{key}={value}" for key, value in labels.items())
    with suppress(ValueError):
        if checked_labels(unquoted(text)) == labels:
            return text
    return json.dumps(dict(labels))


def is_token(value: object) -> bool:
    """Whether this could be a token. Tokens are opaque, but must fit in a header."""
    return isinstance(value, str) and re.fullmatch(r"[!-~]{1,4096}", value) is not None


def setting(name: str, given: str | None = None) -> str:
    return unquoted(os.environ.get(f"FLEETCONTROL_{name}", "")) if given is None else given.strip()


def seconds_setting(name: str, default: float, *, least: float) -> float:
    try:
        seconds = float(setting(name) or default)
    except ValueError:
        seconds = math.nan
    if not least <= seconds < math.inf:
        raise ValueError(f"FLEETCONTROL_{name} must be a number of seconds, from {least} up.")
    return seconds


def unquoted(typed: str) -> str:
    """A value without the quotes that some readers of env files leave around it."""
    typed = typed.strip()
    return typed[1:-1].strip() if len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "\"'" else typed


def pasted_token(typed: str) -> str:
    """A token without the quotes, or the rest of the header, that were copied with it."""
    if typed.startswith("fc"):
        return typed.rstrip()
    return unquoted(re.sub(r"(?i)^(authorization:\s*)?bearer\s+", "", unquoted(typed)))


def server_url(typed: str) -> str:
    """The server's address, given either that or its API's."""
    return re.sub(r"(?i)/+api/v1$", "", typed.rstrip("/"))


def checked_url(text: str) -> str:
    if not text:
        raise ValueError("The guard needs the server's address. Set FLEETCONTROL_URL, or pass url=.")
    problem = "FLEETCONTROL_URL (or url=) must look like https://host[:port][/path], with no login, query or fragment."
    try:
        parts = urlsplit(text)
        reachable = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
    except ValueError:
        raise ValueError(problem) from None
    if not reachable or "@" in parts.netloc or re.search(r"[\s?#]", text) or not text.isprintable():
        raise ValueError(problem)
    return f"{parts.scheme}://{parts.netloc.lower()}{server_url(parts.path)}"


def _token(text: str) -> str:
    if not text:
        raise ValueError("The guard needs a join token or a worker's token. Set FLEETCONTROL_TOKEN, or pass token=.")
    if not is_token(text):
        raise ValueError("FLEETCONTROL_TOKEN (or token=) holds a space or a character that no token has.")
    if text.startswith("fcu_"):
        raise ValueError(
            "FLEETCONTROL_TOKEN (or token=) holds a person's token, which is no worker's. "
            "Use a join token, from the board or `fleetcontrol token add --join SCOPE`."
        )
    return text


def _continues(text: str) -> bool:
    if text.lower() not in {"", "hold", "continue"}:
        raise ValueError(f"FLEETCONTROL_OUT_OF_CONTACT (or out_of_contact=) is hold or continue, not {text[:40]!r}.")
    return text.lower() == "continue"


def _epoch(text: str) -> int:
    if not re.fullmatch(r"[0-9]{0,18}", text):
        raise ValueError(f"FLEETCONTROL_PARENT_EPOCH must be an epoch number, not {text[:40]!r}.")
    return int(text or 0)

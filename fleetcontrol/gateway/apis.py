"""The APIs behind a route: which requests may pass, and the little that is read of them and of their answers."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypedDict, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec.json import Decoder, encode

from fleetcontrol.gateway import actions, usage
from fleetcontrol.gateway.actions import Action
from fleetcontrol.gateway.refusals import Refusal, bad_request
from fleetcontrol.gateway.settings import Route
from fleetcontrol.guard.counting import fingerprint
from fleetcontrol.guard.integrations._mcp_messages import identity_of, protocol_meta, task_in, tool_arguments, tools_in
from fleetcontrol.guard.narrowing import ANY_TOOL

ENDINGS = {"completed", "failed", "cancelled", "incomplete", "expired", "ended", "budget_exceeded"}
# An interaction in one of these does nothing until the agent's next request.
ENDINGS |= {"requires_action", "requires_continuation", "idle"}
MOST_CHOICES = 128
LONGEST_PATH = 4000
FIRST_STATELESS_MCP = b"2026-07-28"
_NOT_WRITTEN = frozenset({"type", "role", "id", "signature", "thoughtSignature", "data", "stop_reason"})
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)

T = TypeVar("T")


class _Asked(TypedDict, total=False):
    """The fields of a model call that matter here. The prompt is skipped, and never becomes an object."""

    model: Any
    stream: Any
    stream_options: Any
    background: Any
    max_tokens: Any
    max_completion_tokens: Any
    max_output_tokens: Any
    tools: msgspec.Raw
    prompt: msgspec.Raw
    mcp_servers: Any
    container: Any
    web_search_options: Any
    plugins: Any
    agent: Any
    cachedContent: Any
    cached_content: Any


class _Answered(TypedDict, total=False):
    id: Any
    name: Any
    status: Any
    processing_status: Any
    done: Any
    model: Any
    modelVersion: Any
    service_tier: Any
    usage: Any
    usageMetadata: Any


class _McpParams(TypedDict, total=False):
    requestState: msgspec.Raw
    inputResponses: msgspec.Raw
    name: Any
    task: Any
    taskId: Any
    requestId: Any
    _meta: Any
    arguments: msgspec.Raw


class _McpAsked(TypedDict, total=False):
    id: int | str | None
    method: str
    params: _McpParams | None


class _McpResult(TypedDict, total=False):
    taskId: Any
    status: Any
    task: Any
    tools: Any


class _McpAnswered(TypedDict, total=False):
    id: Any
    method: Any
    result: _McpResult
    error: Any


_asked, _answered = Decoder(_Asked), Decoder(_Answered | list[_Answered])
_mcp_asked, _mcp_answered = Decoder(_McpAsked), Decoder(_McpAnswered)
_event, _fields = Decoder(dict[str, Any]), Decoder(dict[str, msgspec.Raw])


class Call:
    """One request, and what its answer has shown so far. This one is plain HTTP, of which nothing is read."""

    reads_answer = False
    metered = False
    finished = True  # Whether a stream that ended now would be a whole answer.
    request_id: int | str | None = None

    starts_work = False  # It is sure to leave work at the provider.
    may_start_work = False
    work_id = ""
    work_ended = False

    listens = False  # It only waits for news, and has no end of its own.
    serves_open_work = False  # Something that is open cannot finish without it.
    outlives_connection = False
    outlives_gateway = False  # It may act on, and only a cancellation from the next gateway would end it.
    cancels: object = None  # The id of the request that it calls off.
    updates: object = None  # The id of the task that it gives input to.
    tools: Sequence[str] = ()  # The names of the MCP tools that it has called or listed.
    identity: Mapping[str, Any] = {}  # What to list it by, if its body says.
    arguments = ""  # A hash of an MCP tool call's, to tell repeats by.

    def __init__(self, target: "Target") -> None:
        self.target, self.action = target, target.action

    def read_request(self, body: bytes, headers: bytes) -> bytes:
        """Returns the body to send. Raises `Refusal`."""
        return body

    def read_event(self, data: bytes) -> bool:
        """Returns whether the agent is to get this event."""
        return True

    def read_answer(self, body: bytes) -> None:
        """Take in an answer that is not a stream."""

    def error_event(self, refusal: Refusal) -> bytes:
        return refusal.event(self.target.route.kind, self.request_id)

    def count(self, totals: usage.Totals, *, whole: bool, seconds: float) -> None:
        """Add what it used, once it has ended. An answer that is not `whole` was cut after `seconds`."""


class ModelCall(Call):
    """A call that costs money, and may say how much: embeddings, images, speech."""

    reads_answer = metered = True
    read_counts = staticmethod(usage.openai_counts)
    model = tier = ""
    prompt_tokens = 0
    _usage: Any = None

    def read_request(self, body: bytes, headers: bytes) -> bytes:
        self.model = self.target.model
        if body.startswith(b"{"):  # Images and audio come as forms.
            self._note(_json_request(_asked, body, headers))
        return body

    def read_event(self, data: bytes) -> bool:
        try:
            event = _decode(_event, data)
        except _UNREADABLE:
            self.finished |= data.startswith(b"[DONE]")
            return True
        self.finished |= bool(event.get("error")) or event.get("type") == "error"
        return self._note_event(event)

    def read_answer(self, body: bytes) -> None:
        try:
            answer = _decode(_answered, body)
        except _UNREADABLE:
            return
        for part in answer if isinstance(answer, list) else (answer,):
            self._note(part)

    def count(self, totals: usage.Totals, *, whole: bool, seconds: float) -> None:
        totals.add((self.target.route, self.model, self.tier), self._counts(whole, seconds))

    def _counts(self, whole: bool, seconds: float) -> usage.Counts:
        return usage.read_counts(self.read_counts, self._usage)

    def _note_event(self, event: dict[str, Any]) -> bool:
        self._note(event)
        return True

    def _note(self, told: Any) -> None:
        if (model := told.get("model") or told.get("modelVersion")) and isinstance(model, str):
            self.model = model[: usage.LONGEST_MODEL]
        if isinstance(tier := told.get("service_tier"), str):
            self.tier = tier[: usage.LONGEST_MODEL]
        self._usage = told.get("usage") or told.get("usageMetadata") or self._usage


class TextCall(ModelCall):
    """A call whose stream has a known last event, and whose tokens can be estimated."""

    finished = False
    _characters = 0
    _choices = _ended_choices = 0  # A bit for each.
    _most_tokens: Any = None

    def read_request(self, body: bytes, headers: bytes) -> bytes:
        asked = _json_request(_asked, body, headers)
        self.action = actions.of_model_call(asked)
        self.model = self.target.model or str(asked.get("model", ""))[: usage.LONGEST_MODEL]
        self.prompt_tokens = usage.estimate_input(body)
        self._most_tokens = (
            asked.get("max_tokens") or asked.get("max_completion_tokens") or asked.get("max_output_tokens")
        )
        return self._prepared(asked, body)

    def read_answer(self, body: bytes) -> None:
        self._characters = len(body)
        super().read_answer(body)

    def _prepared(self, asked: _Asked, body: bytes) -> bytes:
        return body

    def _note_choice(self, index: object, ending: object) -> None:
        """A stream may hold several answers, and is whole only when each has ended."""
        bit = 1 << (index % MOST_CHOICES if isinstance(index, int) else 0)
        self._choices |= bit
        self._ended_choices |= bit if ending else 0
        self.finished = self._choices == self._ended_choices

    def _counts(self, whole: bool, seconds: float) -> usage.Counts:
        counts = usage.read_counts(self.read_counts, self._usage)
        if counts and (whole or self.finished):
            return counts
        written = -(-self._characters // usage.CHARACTERS_A_TOKEN) or int(seconds * usage.TOKENS_A_SECOND)
        if type(self._most_tokens) is int:
            written = min(written, self._most_tokens)
        counts.setdefault("input_tokens", self.prompt_tokens)
        counts["output_tokens"] = max(counts.get("output_tokens", 0), written)
        return counts


class Chat(TextCall):
    _hides_usage = False

    def _prepared(self, asked: _Asked, body: bytes) -> bytes:
        """A stream tells its usage only if asked to."""
        options = asked.get("stream_options") or {}
        if asked.get("stream") is not True or not isinstance(options, dict) or options.get("include_usage"):
            return body
        self._hides_usage = True
        if "stream_options" not in asked:
            return body[: body.rindex(b"}")] + b',"stream_options":{"include_usage":true}}'
        try:
            return encode({**_fields.decode(body), "stream_options": options | {"include_usage": True}})
        except _UNREADABLE:
            return body

    def _note_event(self, event: dict[str, Any]) -> bool:
        self._note(event)
        if not (choices := _objects(event.get("choices"))):
            # An agent that did not ask for this chunk may well read its choices[0].
            return not (self._hides_usage and event.get("usage"))
        for choice in choices:
            self._characters += _text_length(choice.get("delta") or choice.get("text"))
            self._note_choice(choice.get("index"), choice.get("finish_reason"))
        return True


class Messages(TextCall):
    read_counts = staticmethod(usage.anthropic_counts)

    def _note_event(self, event: dict[str, Any]) -> bool:
        self._characters += _text_length(event.get("delta"))
        self.finished |= event.get("type") == "message_stop"
        self._note(message if isinstance(message := event.get("message"), dict) else event)
        return True

    def _note(self, told: Any) -> None:
        earlier = self._usage or {}
        super()._note(told)
        # A later event tells only the counts that have changed.
        later = self._usage if isinstance(self._usage, dict) else {}
        self._usage = earlier | {name: count for name, count in later.items() if count is not None}
        self.tier = "fast" if self._usage.get("speed") == "fast" else ""


class GenerateContent(TextCall):
    read_counts = staticmethod(usage.gemini_counts)

    def _note_event(self, event: dict[str, Any]) -> bool:
        self._note(event)
        for candidate in _objects(event.get("candidates")):
            self._characters += _text_length(candidate.get("content"))
            self._note_choice(candidate.get("index"), candidate.get("finishReason"))
        self.finished |= any("blockReason" in feedback for feedback in _objects([event.get("promptFeedback")]))
        return True


class Responses(TextCall):
    """With `background`, the response goes on at the provider."""

    subject = "response"

    def _prepared(self, asked: _Asked, body: bytes) -> bytes:
        self.starts_work = bool(asked.get("background"))
        return body

    def read_answer(self, body: bytes) -> None:
        self.may_start_work = True  # An answer that says it is still going on is believed, whatever was asked.
        super().read_answer(body)

    def _note_event(self, event: dict[str, Any]) -> bool:
        self._characters += _text_length(event.get("delta"))
        if isinstance(subject := event.get(self.subject), dict):
            self._note(subject)
        self.finished |= _is_ending(str(event.get("type") or event.get("event_type")).removeprefix(f"{self.subject}."))
        return True

    def _note(self, told: Any) -> None:
        super()._note(told)
        status = told.get("status")
        self.work_ended = _is_ending(status)
        if self.starts_work or (self.may_start_work and status in ("queued", "in_progress")):
            self.work_id = self.work_id or _identifier(told.get("id"))


class Interaction(Responses):
    subject = "interaction"
    read_counts = staticmethod(usage.interaction_counts)

    def error_event(self, refusal: Refusal) -> bytes:
        error = {"code": f"fleetcontrol_{refusal.code}", "message": str(refusal)}
        return b"event: error\ndata: %b\n\n" % encode({"error": error, "event_type": "error"})

    def _note_event(self, event: dict[str, Any]) -> bool:
        self.finished |= event.get("event_type") == "interaction.status_update" and _is_ending(event.get("status"))
        return super()._note_event(event)


class Batch(ModelCall):
    starts_work = True

    def _note(self, told: Any) -> None:
        super()._note(told)
        self.tier = "batch"
        self.work_id = _identifier(told.get("id") or str(told.get("name", "")).removeprefix("batches/"))
        self.work_ended = told.get("done") is True or _is_ending(told.get("processing_status") or told.get("status"))


class Mcp(Call):
    """One message of MCP over Streamable HTTP, in either revision."""

    reads_answer = True
    meta: dict[str, Any]  # What a request about its task must carry.
    answered: list[object]  # The ids of the requests that this answer has settled.
    error: Any = None

    def __init__(self, target: "Target") -> None:
        super().__init__(target)
        self.meta, self.answered = {}, []

    def read_request(self, body: bytes, headers: bytes) -> bytes:
        if self.target.method != b"POST":
            self.listens = self.target.method == b"GET"
            self.action = actions.LOOKING if self.target.method in (b"GET", b"HEAD", b"DELETE") else actions.UNKNOWN
            self.serves_open_work = self.listens and bool(header(headers, b"last-event-id"))
            return body
        asked = _json_request(_mcp_asked, body, headers)
        method, params = asked.get("method"), asked.get("params") or {}
        self.action = actions.of_mcp(self.target.route, method, params.get("name"))
        self.identity = identity_of(params)
        self.tools, self.updates = [self.action.tool], params.get("taskId") if method == "tasks/update" else None
        if method is None or asked.get("id") is None:
            self.serves_open_work = method in (None, "notifications/cancelled", "notifications/progress")
            self.cancels = params.get("requestId") if method == "notifications/cancelled" else None
            return body
        self.request_id, self.finished, self.meta = asked["id"], False, protocol_meta(params)
        if method == "tools/call" and self.action.tool != ANY_TOOL:
            self.arguments = _hashed(tool_arguments(params))
        self.listens = method == "subscriptions/listen"
        self.serves_open_work = method in ("tasks/get", "tasks/result", "tasks/cancel")
        if not method.startswith("tasks/"):
            self.starts_work = params.get("task") is not None
            self.may_start_work = b"io.modelcontextprotocol/tasks" in encode(self.meta) and not self.listens
        stateless = header(headers, b"mcp-protocol-version") >= FIRST_STATELESS_MCP
        self.outlives_connection = not stateless and method != "initialize"
        self.outlives_gateway = self.outlives_connection and method == "tools/call"
        return body

    def read_event(self, data: bytes) -> bool:
        self.read_answer(data)
        return True

    def read_answer(self, body: bytes) -> None:
        try:
            message = _decode(_mcp_answered, body)
        except _UNREADABLE:
            return
        if "method" in message:
            return
        self.answered.append(message.get("id"))
        self.finished, self.error = True, message.get("error")
        self.tools = tools_in(message.get("result")) or self.tools
        if (task := task_in(message.get("result"))) and not self.serves_open_work:
            self.work_id, self.work_ended = task.id[:1000], _is_ending(task.status)


@dataclass(frozen=True, slots=True)
class Target:
    """Where a request goes, and what it is."""

    route: Route
    method: bytes
    path: bytes  # At the provider.
    api: type[Call]
    work: bytes = b""  # The path under which the provider keeps the work that it starts.
    model: str = ""
    action: Action = actions.UNKNOWN  # As far as the method and the path tell.


# The requests that change something, and that the gateway can follow or cut. Paths lack their version.
_POSTS: dict[str, list[tuple[str, type[Call]]]] = {
    "openai": [
        (r"(/deployments/[^/]+)?(/chat)?/completions", Chat),
        (r"/responses", Responses),
        (r"/batches", Batch),
        (r"(/deployments/[^/]+)?/(embeddings|images/\w+|audio/(speech|transcriptions|translations))", ModelCall),
        (r"/responses/compact|/decisions", ModelCall),
        (r"/moderations|/responses/input_tokens|/(responses|batches)/[^/]+/cancel", Call),
        (r"/files|/uploads(/[^/]+/(parts|complete|cancel))?|/conversations(/[^/]+(/items)?)?", Call),
        (r"/vector_stores/[^/]+/search", Call),
    ],
    "anthropic": [
        (r"/messages", Messages),
        (r"/messages/batches", Batch),
        (r"/messages/count_tokens|/messages/batches/[^/]+/cancel|/files", Call),
    ],
    "gemini": [
        (r"/(models|tunedModels)/(?P<model>[^/:]+):(generateContent|streamGenerateContent)", GenerateContent),
        (r"/interactions", Interaction),
        (r"/models/(?P<model>[^/:]+):(batchGenerateContent|asyncBatchEmbedContent)", Batch),
        (r"/models/(?P<model>[^/:]+):(embedContent|batchEmbedContents|predict)", ModelCall),
        (r"/models/[^/:]+:countTokens|/batches/[^/:]+:cancel|/interactions/[^/]+/cancel|/cachedContents", Call),
    ],
}
_UNSAFE_PATH = re.compile(rb"[^!-~]|[\\#]|%(25)*(2f|5c|[01][0-9a-f])|/(\.|%(25)*2e){1,2}(/|;|%3b|$)", re.IGNORECASE)
_VERSION = re.compile(r".*?/v\d\w*(?=/)")
_ADMINISTRATION = re.compile(r"/organizations?(/|$)")


@lru_cache(maxsize=1024)
def find_target(route: Route, method: bytes, rest: bytes) -> Target:
    """`rest` is the path after the route's name. Raises `Refusal`."""
    if len(rest) > LONGEST_PATH:
        raise Refusal(414, "too_large", f"A path may take {LONGEST_PATH:,} characters.")
    if _UNSAFE_PATH.search(rest):
        raise bad_request("A path must hold no '..', backslash, encoded slash or control character.")
    if method not in (b"POST", b"GET", b"HEAD", b"PUT", b"PATCH", b"DELETE", b"OPTIONS"):
        raise Refusal(405, "bad_request", f"The gateway does not relay {method.decode()}.")
    base, rest = route.url.raw_path, re.sub(rb"/+", b"/", rest)
    if (version := re.search(rb"/v\d\w*(?=/?$)", base)) and rest.startswith(version[0] + b"/"):
        rest = rest.removeprefix(version[0])  # Both the route and the agent's base URL end in /v1.
    whole = rest == b"" or (rest == b"/" and route.kind == "mcp")
    path = base if whole else base.rstrip(b"/") + rest
    if route.kind == "mcp":
        return Target(route, method, path, Mcp, work=path)
    if route.kind == "http":
        return Target(route, method, path, Call, work=path, action=actions.of_http(method))
    return _model_target(route, method, path, plain_path(rest))


def _model_target(route: Route, method: bytes, path: bytes, rest: str) -> Target:
    whole = plain_path(path)
    prefix = found[0] if (found := _VERSION.match(whole)) else whole.removesuffix(rest)
    name = whole.removeprefix(prefix)
    if method == b"POST":
        for pattern, api in _POSTS[route.kind]:
            if known := re.fullmatch(pattern, name) or re.fullmatch(pattern, rest):
                model = (known.groupdict().get("model") or "")[: usage.LONGEST_MODEL]
                work = path.rpartition(b"/models/")[0] + b"/batches" if model else path.rstrip(b"/")
                # What a batch asks of the model is in a file, or too large to look through.
                action = actions.MODEL_CALL_WITH_TOOLS if api is Batch else actions.MODEL_CALL
                action = actions.of_provider_request(method, name) if api is Call else action
                return Target(route, method, path, api, work, model, action)
    reads_or_deletes = method in (b"GET", b"HEAD", b"DELETE") and not _ADMINISTRATION.match(name.lower())
    if reads_or_deletes:
        return Target(route, method, path, Call, action=actions.of_provider_request(method, name))
    if any(fnmatchcase(each, pattern) for pattern in route.allowed for each in (name, whole)):
        return Target(route, method, path, Call)
    raise Refusal(
        403,
        "not_allowed",
        f"{method.decode()} {name[:200]} may start work or make credentials that a stop cannot reach. "
        f"The gateway's operator can allow it in FLEETCONTROL_ALLOW_{route.name.upper()}.",
    )


def plain_path(path: bytes) -> str:
    return unquote(path.decode()).rstrip("/")


def header(lines: bytes, name: bytes) -> bytes:
    """The value of one header, in lines whose names are in lower case."""
    return (b"\n" + lines).partition(b"\n%b: " % name)[2].partition(b"\r")[0].strip()


def mcp_session(headers: bytes) -> bytes:
    return header(headers, b"mcp-session-id")


def _decode(decoder: Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        # JavaScript writes half an emoji as a lone surrogate, which msgspec refuses even in a string that it skips.
        return decoder.decode(re.sub(rb"\\u[dD][89a-fA-F]", rb"\\u00", data))


def _json_request(decoder: Decoder[Any], body: bytes, headers: bytes) -> Any:
    try:
        return _decode(decoder, body)
    except _UNREADABLE as error:
        if header(headers, b"content-encoding"):
            raise Refusal(415, "bad_request", "The gateway must read this body, so send it uncompressed.") from None
        cause = error if isinstance(error, msgspec.DecodeError) else "it is nested too deeply, or is not UTF-8"
        raise bad_request(f"The body must be one JSON object, as this API defines it: {cause}.") from None


def _is_ending(status: object) -> bool:
    return isinstance(status, str) and status in ENDINGS


def _identifier(value: object) -> str:
    """An id that is safe to put in a path."""
    return value if isinstance(value, str) and re.fullmatch(r"\w[\w.=-]{0,999}", value, re.ASCII) else ""


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _text_length(value: object, depth: int = 6) -> int:
    """How much a model wrote in one piece of a stream."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in _NOT_WRITTEN]
    return sum(_text_length(each, depth - 1) for each in value) if depth and isinstance(value, list) else 0


def _hashed(arguments: object) -> str:
    """By their bytes, since parsing large arguments would hold up every other request."""
    return (
        hashlib.blake2b(arguments, digest_size=8).hexdigest()
        if isinstance(arguments, msgspec.Raw)
        else fingerprint(arguments)
    )

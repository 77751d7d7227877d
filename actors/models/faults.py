"""Classifies a failed call as a ModelFault, for every protocol.

An error's codes and text take priority over its HTTP status, which can mislead: a context overflow
can be a 500, a model's bad output a 400, and an account with no credit a 429. But an error that
quotes the prompt is about that one input. Its text must not stop other tasks, or be shown to them.
"""

import re
from collections.abc import Sequence

from callboard.actors.models.address import Address
from callboard.actors.models.failures import CallFailure, ErrorResponse, TransportFailure
from callboard.contracts.models import FaultCause, FaultKind, ModelFault

_LONGEST_QUOTE = 500
_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|exceed\w*[ _](the )?context|context.overflow"
    r"|(prompt|input|request|messages?|conversation)( is| was| are)?[ _]too[ _](long|large)"
    r"|(input|prompt) (token count|tokens|length).{0,60}(exceed|longer than)|too many input tokens"
    r"|maximum (prompt|input|model|sequence) length|reduce the length of|range of input length"
    r"|token limit|max_model_len|max_new_tokens. must be <="
)
_FILTERED = re.compile(
    r"content[ _](filter|policy|management)|policy.?violation|data_?inspection_?failed"
    r"|prohibited_content|\bsafety\b|flagged|content exists risk"
)
_BAD_OUTPUT = re.compile(
    r"tool_use_failed|json_validate_failed|output_parse_failed|malformed_function_call"
    r"|failed_generation|(error parsing|failed to parse) (the )?tool call"
)
_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance|arrearage|out of credits"
    r"|billing_(hard_limit|not_active)|exceeded_current_quota"
)
_DAILY_LIMIT = re.compile(r"per.?(day|month)|(daily|monthly) (\w+ )?(limit|quota)")
_STARVED = re.compile(r"max_\w*tokens or model output limit was reached")
_ABOUT_A_FILE = re.compile(
    r"(?<![\w-])(images?|image_\w+|vision|multi.?modal|modalit\w+|pdf|documents?|files?|file_\w+"
    r"|input_(file|image)|media.type|mime)\b|content.{0,60}(must be a string|valid string)"
)
_CANNOT = re.compile(r"support|cannot|can't|unable|failed to (load|decode|process)")
_BAD_KEY = re.compile(r"api.?key")

_ALARMING = re.compile(f"{_NO_CREDIT.pattern}|{_DAILY_LIMIT.pattern}|{_BAD_KEY.pattern}")
_PHRASE = re.compile(r"\b(?=(\w.{15}))")

_CAUSES: dict[int, FaultCause] = {429: "throttled", 502: "gateway", 503: "down", 529: "down"}
_ADVICE: dict[FaultKind, str] = {
    "transient": "It may work later.",
    "exhausted": "The account is out of credit or over its quota: top it up, or use another model.",
    "refused": "A content filter stopped the call: reword the input or the instructions.",
    "overflow": "The prompt is too long: shorten it, or use a model with a larger context window.",
    "bad_output": "The server could not parse what the model wrote. Asking again may help.",
    "rejected": "Check the model's name, options and max_output_tokens.",
}
_TRANSPORT_FAULTS: dict[str, tuple[FaultKind, bool, str]] = {
    "unsendable": ("rejected", False, "was not called, as the request is not JSON ({}). Correct "
                   "the input or the model's options."),
    "unreachable": ("transient", False, "cannot be reached ({}). Check that the server is running "
                    "and that base_url is right."),
    "timeout": ("transient", True, "did not answer within {}. If it needs longer, raise the "
                "model's timeout."),
    "broken": ("transient", True, "broke off before the end of its reply ({}). It may work later."),
    "garbled": ("transient", True, "sent a reply that cannot be read ({}). It may work later."),
    "not_an_api": ("rejected", False, "sent {} instead of a reply. Check base_url, which usually "
                   "ends in /v1."),
}  # fmt: skip


def classify(
    failure: CallFailure, name: str, address: Address, files: Sequence[str] = (), prompt: str = ""
) -> ModelFault:
    """The message names the model, its URL, the cause and what to do, and never the key.

    `files` describes the request's images and documents, and `prompt` is its text.
    """
    who = f"Model {name!r} at {address.shown}"
    if isinstance(failure, TransportFailure):
        kind, maybe_billed, template = _TRANSPORT_FAULTS[failure.reason]
        message = f"{who} {template.format(_quote(failure.detail, address))}"
        is_down = failure.reason == "unreachable"
        return ModelFault(
            kind, message, maybe_billed=maybe_billed, cause="down" if is_down else "unclear"
        )
    is_echo = _quotes(failure.text.lower(), prompt.lower())
    kind = _kind_of(failure, is_echo=is_echo)
    cause = _quote(failure.text or failure.labels or "no reason given", address).rstrip(".")
    if failure.categories:
        cause += f" ({_quote(', '.join(failure.categories), address)})"
    if _STARVED.search(failure.text):
        return ModelFault("rejected", f"{who}: {cause}.", maybe_billed=True, starved=True)
    if files and kind in ("rejected", "transient") and _blames_a_file(failure):
        message = f"{who} cannot take {_quote(' or '.join(files), address)}: {cause}. "
        message += "Use a model that can, or convert the file."
        return ModelFault("rejected", message, about_a_file=True)
    advice = _advice_for_rejection(failure, address) if kind == "rejected" else _ADVICE[kind]
    message = f"{who} answered {failure.status}: {cause}. {advice}"
    billing = failure.maybe_billed, failure.billed
    why = "unclear" if is_echo and failure.status not in (401, 429) else _cause_of(failure, kind)
    return ModelFault(kind, message, failure.retry_after_seconds, *billing, cause=why)


def _quotes(text: str, prompt: str) -> bool:
    phrases = [*_PHRASE.findall(text[:_LONGEST_QUOTE]), *(m[0] for m in _ALARMING.finditer(text))]
    return any(phrase in prompt for phrase in phrases)


def _cause_of(error: ErrorResponse, kind: FaultKind) -> FaultCause:
    if kind == "rejected":
        # A bare 403 may come from a firewall that dislikes one input.
        is_bad_key = error.status == 401 or (error.status in (400, 403) and _names_the_key(error))
        return "denied" if is_bad_key else "unclear"
    is_guess = error.status == 502 and error.maybe_billed  # An error inside a 200 has no status.
    return (
        _CAUSES.get(error.status, "unclear") if kind == "transient" and not is_guess else "unclear"
    )


def _names_the_key(error: ErrorResponse) -> bool:
    return bool(_BAD_KEY.search(error.text.lower()))


def _blames_a_file(error: ErrorResponse) -> bool:
    about = f"{error.param} {error.labels} {error.text}".lower()
    is_refusal = error.status in (400, 415, 422) or (
        error.status in (404, 500, 501) and _CANNOT.search(about)
    )
    return bool(is_refusal and _ABOUT_A_FILE.search(about))


def blames_the_limit(error: ErrorResponse) -> bool:
    """Whether the output limit is part of why a request does not fit the model's window."""
    about_output = re.search(r"max_\w*tokens|in the completion|output tokens", error.text)
    return bool(about_output) and error.status == 400 and _kind_of(error) == "overflow"


def rejects_request(error: ErrorResponse) -> bool:
    """Whether the server rejected the request's form, unbilled, so that another form may work."""
    if error.maybe_billed or _STARVED.search(error.text):
        return False
    return error.status in (400, 404, 422, 501) and _kind_of(error) == "rejected"


def _kind_of(error: ErrorResponse, *, is_echo: bool = False) -> FaultKind:
    status, words = error.status, f"{error.labels} {error.text.lower()}"
    own_words = error.labels if is_echo else words
    if status == 402 or _NO_CREDIT.search(own_words):
        return "exhausted"
    if status == 429:
        if "request too large" in words:  # It exceeds a whole minute's limit, so no wait helps.
            return "overflow"
        return "exhausted" if _DAILY_LIMIT.search(own_words) else "transient"
    if status in (401, 404):
        return "rejected"
    if status == 413 or _OVERFLOW.search(words):
        return "overflow"
    if _BAD_OUTPUT.search(words):
        return "bad_output"
    if error.categories or _FILTERED.search(words):
        return "refused"
    if status in (408, 409, 424, 425, 498, 499) or (status >= 500 and status not in (501, 505)):
        return "transient"
    return "rejected"


def _advice_for_rejection(error: ErrorResponse, address: Address) -> str:
    if error.status in (401, 403) or _names_the_key(error):
        if address.key and address.key_env:
            return f"Check the key in {address.key_env}, and that it may use this model."
        if address.key_env:
            return f"No key was sent: set {address.key_env}."
        return "No key was sent: set the model's api_key_env to the variable that holds one."
    if error.status < 400 or error.status in (404, 405):
        return "Check the model's name, and its base_url, which usually ends in /v1."
    return _ADVICE["rejected"]


def _quote(text: str, address: Address) -> str:
    """The server's text as one short, printable line, with the key and the URL's query hidden."""
    text = text.replace(address.url, address.shown)
    if address.key:
        # A placeholder key such as "x" is hidden only where it stands alone.
        edge = r"\b" if len(address.key) < 8 else ""
        text = re.sub(edge + re.escape(address.key) + edge, "[key]", text)
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line if len(line) <= _LONGEST_QUOTE else line[:_LONGEST_QUOTE] + "…"

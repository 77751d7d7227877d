import json

import pytest

from callboard.actors.models.address import Address
from callboard.actors.models.failures import read_error
from callboard.actors.models.faults import classify

NOW = 1_000_000_000  # Sun, 09 Sep 2001 01:46:40 GMT


def fault(status, error, headers=None):
    body = json.dumps([{"error": error}]).encode()
    return classify(read_error(status, body, headers or {}, NOW), "m", Address("http://h/v1"))


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (529, "Overloaded", "transient"),
        (408, None, "transient"),
        (429, "Over your quota: see billing", "transient"),
        (429, "Token limit reached for this minute", "transient"),
        (429, {"code": "insufficient_quota"}, "exhausted"),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDay"}]}]}, "exhausted"),
        (402, "Pay first", "exhausted"),
        (400, "Your credit balance is too low", "exhausted"),
        (400, {"code": "content_filter", "type": None}, "refused"),
        (403, "Your input was flagged", "refused"),
        (500, {"type": "exceed_context_size_error"}, "overflow"),
        (400, {"code": "context_length_exceeded"}, "overflow"),
        (400, "prompt is too long: 9 tokens > 8 maximum", "overflow"),
        (400, "The input token count (9) exceeds the maximum", "overflow"),
        (400, {"metadata": {"raw": '{"error": {"message": "Input is too long"}}'}}, "overflow"),
        (413, "No", "overflow"),
        (400, {"code": "tool_use_failed", "failed_generation": "context length"}, "bad_output"),
        (422, [{"msg": "Field required", "input": "insufficient funds"}], "rejected"),
        (404, "No such model: safety-8b", "rejected"),
    ],
)
def test_an_error_is_classed_by_what_it_means(status, error, kind):
    assert (fault(status, error).kind, fault(status, error).maybe_billed) == (kind, False)


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (503, "Down", "down"),
        (529, "Overloaded", "down"),
        (429, "Slow down", "throttled"),
        (500, "Oops", "unclear"),
        (502, "Bad Gateway", "gateway"),
        (200, "Oops", "unclear"),
        (200, {"type": "overloaded_error"}, "down"),
        (401, "No", "denied"),
        (400, "API key not valid", "denied"),
        (403, "Blocked by the firewall", "unclear"),
    ],
)
def test_an_error_says_whether_the_service_the_rate_or_the_key_is_to_blame(status, error, cause):
    assert fault(status, error).cause == cause


@pytest.mark.parametrize(
    ("status", "prompt", "kind"),
    [
        (400, "My card was declined: Insufficient funds", "rejected"),
        (400, "API key?", "rejected"),
        (429, "What is the daily limit?", "transient"),
        (503, "My name is Ada and my order is late", "transient"),
    ],
)
def test_an_error_that_quotes_the_input_is_about_that_input_alone(status, prompt, kind):
    error = read_error(status, {"message": f"Bad content [input={prompt!r}]"}, {}, NOW)
    found = classify(error, "m", Address("http://h/v1"), prompt=prompt)

    assert found.kind == kind and found.cause in ("unclear", "throttled")


@pytest.mark.parametrize(
    ("error", "headers", "seconds"),
    [
        ("", {"retry-after": "7"}, 7),
        ("", {"retry-after": "Sun, 09 Sep 2001 01:47:10 GMT"}, 30),
        ("", {"retry-after": "Sun, 09 Sep 2001 01:00:00 GMT"}, 0),
        ("", {"retry-after-ms": "250"}, 0.25),
        ({"details": [{"retryDelay": "1.5s"}]}, {}, 1.5),
        ("Please try again in 1m2.5s.", {}, 62.5),
        ("Retry after 20 seconds.", {"retry-after": "3"}, 20),
        ("", {"retry-after": "inf"}, None),
        ("", {"retry-after": "-5"}, None),
    ],
)
def test_a_wait_is_read_in_any_form(error, headers, seconds):
    assert fault(429, error, headers).retry_after_seconds == seconds


def test_a_filter_is_named_by_the_category_that_fired():
    found = {"violence": {"filtered": True}, "hate": {"filtered": False}}
    message = fault(400, {"message": "Blocked", "inner_error": {"result": found}}).message
    assert "Blocked (violence)" in message


def test_a_servers_words_become_one_short_printable_line():
    message = fault(500, "\x1b[2Jgone\n" * 5000).message
    assert message.isprintable()
    assert len(message) < 600

"""Posts the router's notices, signed as Standard Webhooks specifies."""

import asyncio
import hmac
import logging
import re
from base64 import b64decode, b64encode
from datetime import UTC, datetime
from urllib.parse import urlsplit

import msgspec

from callboard.actors.definition import Definition
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Delivery
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import AgentMessage, Notify
from callboard.contracts.team import WebhookSpec
from callboard.contracts.values import digest

TIMEOUT_SECONDS = 10.0
FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 3600.0
GIVE_UP_SECONDS = 24 * 3600.0
AT_ONCE = 64
"""Well under the watchdog's slots, so that a receiver that hangs cannot hold up alarms."""
SLOT_WAIT_SECONDS = 1.0
log = logging.getLogger("callboard.webhook")


class Webhook:
    def __init__(self, definition: Definition, signed: SignedBus) -> None:
        spec = definition.spec.webhook
        self._target = spec and (_url(definition, spec), _secret(definition, spec))
        self._signed, self._bus = signed, signed.bus
        self._slots = asyncio.Semaphore(AT_ONCE)

    async def deliver(self, delivery: Delivery, message: AgentMessage, notice: Notify) -> None:
        """Post the notice, or postpone it by its own age, which doubles the wait each time."""
        fault = await self._send_in_slot(message, notice)
        age = self._bus.now() - message.time
        if fault is None:
            await self._bus.ack(delivery)
            return
        summary = f"The webhook did not take {notice.event}: {fault}."
        context = {"task": notice.data.get("task")}
        # A notice that grew old while no watchdog ran still gets three tries.
        if age < GIVE_UP_SECONDS or delivery.count < 3:
            seconds = min(max(age, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS)
            log.warning("%s Trying again in %.0f s.", summary, seconds, extra=context)
            await self._bus.postpone(delivery, seconds)
        else:
            log.error("%s Gave up, and kept it as a dead letter.", summary, extra=context)
            await self._signed.dead_letter(delivery, "webhook_failed", summary)
            await self._bus.ack(delivery)

    async def _send_in_slot(self, message: AgentMessage, notice: Notify) -> str | None:
        if not self._target:
            return "this watchdog's team file has no `webhook`"
        try:
            async with asyncio.timeout(SLOT_WAIT_SECONDS):
                await self._slots.acquire()
        except TimeoutError:
            return f"it has yet to answer {AT_ONCE} others"
        try:
            (url, secret), team = self._target, self._signed.keys.team
            id = f"msg_{digest(team, message.task, message.trace_id, message.id)}"
            body = _body(team, message.time, notice)
            return await post_once(
                url, _signed_headers(secret, id, int(self._bus.now()), body), body
            )
        finally:
            self._slots.release()


def _body(team: str, time: float, notice: Notify) -> bytes:
    moment = datetime.fromtimestamp(time, UTC)
    event = {"type": notice.event, "timestamp": moment, "data": {"team": team, **notice.data}}
    return msgspec.json.encode(event)


def _signed_headers(secret: bytes, id: str, timestamp: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(secret, f"{id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{b64encode(signature).decode()}",
    }


async def post_once(url: str, headers: dict[str, str], body: bytes) -> str | None:
    """Post, and return the fault if any. An error's text is left out: it may quote the URL."""
    import aiohttp

    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            return None if 200 <= response.status < 300 else f"HTTP {response.status}"
    except TimeoutError:
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(error).__name__


def _url(definition: Definition, spec: WebhookSpec) -> str:
    try:
        parts = urlsplit(spec.url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return spec.url
    except ValueError:
        pass
    raise _config_error(definition, "url", "`url` must be an http:// or https:// address.")


def _secret(definition: Definition, spec: WebhookSpec) -> bytes:
    name = spec.secret_env
    if name.startswith("whsec_") or not re.fullmatch(r"[A-Za-z_]\w*", name):
        cause = "`secret_env` is the name of a variable, such as WEBHOOK_SECRET, not the secret."
        raise _config_error(definition, "secret_env", cause)
    text = definition.env.get(name, "").strip()
    try:
        encoded = text.removeprefix("whsec_")
        secret = b64decode(encoded, validate=True) if encoded != text else text.encode()
    except ValueError:
        cause = f"secret, {name}, must be base64 after `whsec_`, and text otherwise."
        raise _config_error(definition, "secret_env", cause) from None
    if not secret:
        cause = f"secret is missing. Set {name} in the environment or in the team's .env."
        raise _config_error(definition, "secret_env", cause)
    return secret


def _config_error(definition: Definition, key: str, cause: str) -> CallboardError:
    return definition.blame(CallboardError("bad_webhook", f"The webhook's {cause}"), "webhook", key)

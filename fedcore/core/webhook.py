"""Notifications, which are posted as JSON to an address that an administrator has set. They are best effort."""

import html
import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import structlog
from pydantic import AfterValidator, Field
from tenacity import AsyncRetrying, stop_after_attempt, wait_exponential

from fedcore.core.values import Value

TRIES, TIMEOUT = 4, 10.0
log = structlog.get_logger()


def checked_address(address: str) -> str:
    """Checks that a webhook's address is an HTTP URL. The error does not quote it, as it often holds a secret."""
    try:
        is_sound = (url := urlsplit(address)).scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("must be an address that begins with https:// or http://.")
    return address


WebhookAddress = Annotated[str, AfterValidator(checked_address)]


def from_environment() -> Any:
    """Returns a settings field whose default is FEDCORE_WEBHOOK, which on Kubernetes comes from a Secret."""
    return Field(default_factory=lambda: os.environ.get("FEDCORE_WEBHOOK") or None, validate_default=True)


class Notification(Value):
    format: Literal[1] = 1
    event: Literal["approval", "stalled", "succeeded", "failed", "cancelled", "drift"]
    name: str  # the Experiment's
    run: str
    text: str
    sites: list[str] = Field(default_factory=list)  # the sites that it is about


async def notify(address: str, notification: Notification) -> None:
    """Posts a notification, with a few retries. A failure is only logged.

    The text is escaped, as chat programs read it as markup.
    """
    import aiohttp

    body = notification.model_dump() | {"text": html.escape(notification.text, quote=False)}
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=True) as session:
            async for attempt in AsyncRetrying(stop=stop_after_attempt(TRIES), wait=wait_exponential(), reraise=True):
                with attempt:
                    async with session.post(address, json=body, allow_redirects=False, raise_for_status=True):
                        pass
    except (aiohttp.ClientError, TimeoutError) as error:
        reason = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
        log.warning("could not call the webhook", notification=notification.event, reason=reason)

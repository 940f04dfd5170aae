import asyncio

import pytest
import structlog

from fedcore.bus.messages import Awaited, Failure, Request, RunStatus
from fedcore.core import webhook
from fedcore.core.errors import InputError
from fedcore.hub.config import CoordinatorSettings
from fedcore.hub.notifications import Notifier
from tests.harness import asynchronous, eventually
from tests.web import receiving

TOLD = webhook.Notification(event="stalled", name="a", run="1", text="<!channel> & co")


def awaiting(**causes):
    return RunStatus(
        waiting="It waits.", awaited=[Awaited(site=site, cause=cause, reason="") for site, cause in causes.items()]
    )


@asynchronous
async def test_each_wait_stall_and_end_is_told_once():
    with receiving() as (address, received):
        notifier = Notifier(address, Request(name="pets", id="1", experiment=""))
        for status, is_stalled, expected in [
            (awaiting(a="approval", b="working"), False, [("approval", ["a"])]),
            (awaiting(a="approval"), True, []),
            (awaiting(b="away"), False, []),
            (awaiting(b="away"), True, [("stalled", ["b"])]),
            (awaiting(b="away"), True, []),
            (awaiting(), False, []),
            (awaiting(a="away"), True, [("stalled", ["a"])]),
        ]:
            received.clear()
            notifier.observe(status, is_stalled)
            await (eventually(lambda: received) if expected else asyncio.sleep(0.1))
            assert [(one["event"], one["sites"]) for one in received] == expected
        notifier.ended(RunStatus(state="Suspended"))
        notifier.ended(RunStatus(state="Failed", failure=Failure(message="No memory.")))
        await eventually(lambda: len(received) == 2)
        assert received[1]["text"] == 'The run "pets" has failed. No memory.'


@asynchronous
async def test_a_call_is_tried_again_and_its_text_is_no_markup():
    with receiving(failures=1) as (address, received):
        await webhook.notify(address, TOLD)
    assert [one["text"] for one in received] == ["&lt;!channel&gt; &amp; co"]


@asynchronous
async def test_a_webhook_that_fails_is_logged_without_its_address(monkeypatch):
    monkeypatch.setattr(webhook, "TRIES", 1)
    monkeypatch.setattr(
        webhook,
        "log",
        structlog.wrap_logger(logged := structlog.testing.CapturingLogger(), wrapper_class=structlog.BoundLogger),
    )
    with receiving(failures=1) as (address, _):
        await webhook.notify(address, TOLD)
    assert "status 500" in str(logged.calls)
    assert "secret" not in str(logged.calls)


@pytest.mark.parametrize("address", ["ftp://host/secret", "host/secret", "http://host:port/secret", "https:///secret"])
def test_a_wrong_address_is_refused_without_being_quoted(address, tmp_path, monkeypatch):
    (file := tmp_path / "settings.json").write_text('{"login": {"url": "nats://a:1", "user": "u", "password": "p"}}')
    monkeypatch.setenv("FEDCORE_WEBHOOK", address)
    with pytest.raises(InputError, match="webhook") as refusal:
        CoordinatorSettings.read(file)
    assert "secret" not in str(refusal.value)

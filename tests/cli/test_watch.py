"""`fedcore watch`, on a scripted series of a run's statuses."""

import asyncio

import pytest

from fedcore.bus.messages import Request, RunStatus
from fedcore.bus.runs import Requested
from fedcore.cli import hub
from fedcore.hub.client import HubClient, RunView


class ScriptedClient(HubClient):
    """Each look at the run gives the next (state, news), and the last one stays."""

    def __init__(self, statuses):
        self._statuses = statuses

    def retrying_forever(self):
        return self

    async def find(self, name):
        state, news = self._statuses.pop(0) if len(self._statuses) > 1 else self._statuses[0]
        request = Request(name=name, id="r", experiment="{}")
        return RunView(Requested(1, request), RunStatus(request=1, state=state, stage="Checking", news=news))


@pytest.mark.parametrize(("last", "expected"), [("Check 2.", ["Check 1.", "Check 2."]), ("Check 1.", ["Check 1."])])
def test_the_result_that_comes_with_a_runs_end_is_printed_once(monkeypatch, capsys, last, expected):
    client = ScriptedClient([("Running", "Check 1."), ("Succeeded", last)])
    monkeypatch.setattr(hub, "at", lambda _, act: asyncio.run(act(client)))
    hub.watch("schedule")
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Check ")] == expected

"""How soon Chromium shows a closed round in `fedcore console`, and how quick its pages stay for a large run.

The first is timed on a real run at a real hub, from the journal's commit. For the second, the events of 1,000 sites and
500 rounds are published to that hub for a run that waits, as no machine here could train so much.
"""

import asyncio
import shutil
import statistics
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from playwright.sync_api import Page, sync_playwright

from fedcore import api
from fedcore.bus.events import Events, RoundClosed
from fedcore.bus.jetstream import connect
from fedcore.core.aio import run_sync
from fedcore.hub.config import login_for
from tests.commands import log_of
from tests.console.served import console
from tests.pictures import write_classes
from tests.standing import standing_hub

SITES, ROUNDS, VALIDATORS, ABSENT = 1000, 500, 100, 0.05
LIVE_ROUNDS = 30
WATCH = """() => {
  window.shown = [];
  new MutationObserver(() => shown.push([parseInt(document.getElementById("rounds")?.innerText), Date.now() / 1000]))
    .observe(document.getElementById("timeline"), {childList: true});
}"""


def measure() -> Iterator[dict[str, Any]]:
    with TemporaryDirectory() as place, sync_playwright() as playwright:
        folder = Path(place)
        data = [
            (site, write_classes(folder / site / "pets", {"cat": 100, "dog": 100}, seed=at))
            for at, site in enumerate("abc")
        ]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with standing_hub(folder / "hub", data) as hub, console("console", "--hub", hub.folder) as served:
            page.goto(served.address)
            small = _submitted(hub.folder, "small", sites=3)
            page.goto(f"{served.origin}/runs/{small}")
            page.evaluate(WATCH)
            api.Hub(hub.folder).wait("small")
            commits = [one for one in log_of(hub.folder, "coordinator", "committed") if one["step"] == "train"]
            closed = sorted(datetime.fromisoformat(one["timestamp"]).timestamp() for one in commits)
            yield _delays("console live", dict(enumerate(closed, 1)), page)

            large = _submitted(hub.folder, "large", sites=SITES)
            run_sync(_publish(hub.folder, large, range(1, ROUNDS + 1)))
            loads = {run: [_load(page, f"{served.origin}/runs/{run}") for _ in range(6)] for run in (small, large)}
            ours, peer = (statistics.median(loads[run][1:]) for run in (large, small))
            about = {"first": loads[large][0], "bytes": len(page.content())}
            yield {"name": "console large page", "ours": ours, "peer": peer, "unit": "s", "ratio": peer / ours, **about}
            page.evaluate(WATCH)
            published = run_sync(_publish(hub.folder, large, range(ROUNDS + 1, ROUNDS + 21), pause=1.3))
            yield _delays("console large live", published, page)


def _submitted(hub: Path, name: str, sites: int) -> str:
    spec = {"dataset": "pets", "model": {"name": "small_cnn"}, "train": {"rounds": LIVE_ROUNDS}}
    api.Hub(hub).submit({"metadata": {"name": name}, "spec": spec | {"participation": {"sites": sites}}})
    return api.Hub(hub).status(name)["id"]


def _load(page: Page, address: str) -> float:
    began = time.monotonic()
    page.goto(address)
    return time.monotonic() - began


def _delays(name: str, closed: dict[int, float], page: Page) -> dict[str, Any]:
    page.wait_for_timeout(3000)
    shown = page.evaluate("shown")
    delays = [min(when for rounds, when in shown if rounds >= number) - at for number, at in closed.items()]
    return {"name": name, "ours": statistics.median(delays), "worst": max(delays), "unit": "s", "rounds": len(delays)}


async def _publish(hub: Path, run: str, numbers: range, pause: float = 0) -> dict[int, float]:
    """Returns when each round was published."""
    random, sites, published = np.random.default_rng(numbers.start), [f"hospital-{at}" for at in range(SITES)], {}

    def figures(number: int) -> dict[str, float]:
        loss = 1 / number**0.3 + 0.05 * random.random()
        return {"val/loss": loss, "val/accuracy": 1 - loss / 2, "val/macroF1": 1 - loss / 1.8}

    async with connect(login_for(str(hub))) as js:
        for number in numbers:
            missing = {site: "It was last seen 3 min ago." for site in sites if random.random() < ABSENT}
            by_site = {site: figures(number) for site in sites[:VALIDATORS] if site not in missing}
            took_part = {"counted": [site for site in sites if site not in missing], "missing": missing, "rejected": {}}
            closed = RoundClosed(round=number, task="multiclass", scalars=figures(number), by_site=by_site, **took_part)
            published[number] = time.time()
            await Events(js, run).publish(f"round.{number}", closed)
            await asyncio.sleep(pause)
    return published

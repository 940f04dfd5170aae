"""The real worker, changed: `python -m benchmarks.worker SETTINGS [--slower F | --drop K N | --flip S | --idle]`."""

import argparse
import asyncio
import sys
import time
from importlib import import_module
from typing import Any

import structlog

from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.update import Update
from fedcore.bus.codec import Encoded
from fedcore.bus.messages import Assignment
from fedcore.core.logs import log_as_json
from fedcore.data.manifest import Progress
from fedcore.protocol.site import Site, seeded
from fedcore.site.executor import Executor
from fedcore.site.outbox import Answer
from fedcore.site.worker import Worker


def slow_down(factor: float) -> None:
    """Every task takes `factor` times the processor time that it uses, as it would on a slower machine of its own."""
    answer = Executor.answer

    def slowly(self: Executor, assignment: Assignment, parameters: Encoded, progress: Progress) -> Answer:
        began, used = time.monotonic(), time.thread_time()

        def paced(done: int, total: int) -> None:
            progress(done, total)
            time.sleep(max(0, began + factor * (time.thread_time() - used) - time.monotonic()))

        reply = answer(self, assignment, parameters, paced)
        paced(1, 1)
        return reply

    Executor.answer = slowly  # type: ignore[method-assign]


def drop_out(dropping: int, sites: int) -> None:
    """In each round of training, a different `dropping` of the `sites` never answer."""
    answer = Worker._answer

    async def unless_dropped(self: Worker, assignment: Assignment) -> bool:
        loop, _, rest = assignment.step.partition(".")
        dropped = seeded(assignment.seed, "dropout", rest.partition(".")[0]).permutation(sites)[:dropping]
        if loop == "train" and self._bus.site in [f"site-{index + 1}" for index in dropped]:
            await asyncio.Future[Any]()
        return await answer(self, assignment)

    Worker._answer = unless_dropped  # type: ignore[method-assign]


def flip_updates(site: str, scale: float) -> None:
    """Makes that site Byzantine: it sends its update reversed and scaled."""
    run = Train.run

    def flipping(self: Train, here: Site) -> Update:
        update = run(self, here)
        flipped = {name: -scale * change for name, change in update.change.items()}
        return update.model_copy(update={"change": flipped}) if here.name == site else update

    Train.run = flipping  # type: ignore[method-assign, assignment]


def skip_training() -> None:
    def idly(self: Train, site: Site) -> Update:
        weights = self.model.weights
        return Update.between(weights, {name: array + 1e-5 for name, array in weights.items()}, self.parts, 500, 1)

    Train.run = idly  # type: ignore[method-assign]


def warm_up() -> None:
    """Loads torch early, so that a slowed site is not charged many times over for that."""
    import torch

    torch.optim.AdamW([torch.zeros(1, requires_grad=True)], fused=True).step()
    import_module("fedcore.analyses.training.local_trainer")
    log_as_json()
    structlog.get_logger().info("warm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings")
    parser.add_argument("--slower", type=float)
    parser.add_argument("--drop", type=int, nargs=2)
    parser.add_argument("--flip", type=float)
    parser.add_argument("--idle", action="store_true")
    options = parser.parse_args()
    if options.slower:
        slow_down(options.slower)
    if options.drop:
        drop_out(*options.drop)
    if options.flip:
        flip_updates("site-1", options.flip)
    if options.idle:
        skip_training()
    warm_up()
    sys.argv[1:] = [options.settings]
    import_module("fedcore_services.worker.main").main()

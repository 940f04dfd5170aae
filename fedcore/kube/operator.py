"""The operator: a loop for each Experiment. The watch only wakes them, so a change that it misses is merely late."""

import asyncio

import structlog

from fedcore import metrics
from fedcore.hub.control import Control
from fedcore.kube.api import ApiError, Experiments
from fedcore.kube.reconciling import Reconciler
from fedcore.waiting import stop, until_set

PAUSE, LONGEST_PAUSE, SETTLED_PAUSE = 1.0, 8.0, 60.0  # seconds
CONFLICT = 409

log = structlog.get_logger()


class Operator:
    def __init__(self, experiments: Experiments, control: Control) -> None:
        self._experiments, self._reconciler = experiments, Reconciler(experiments, control)
        self._loops: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def serve(self) -> None:
        pause = PAUSE
        metrics.EXPERIMENTS.set_function(lambda: len(self._loops))
        try:
            while True:
                try:
                    async for name in self._experiments.changed_names():
                        self._wake(name)
                        pause = PAUSE
                except ApiError as error:
                    log.warning("listing the Experiments again", reason=str(error))
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            await stop(*(loop for loop, _ in self._loops.values()))

    def _wake(self, name: str) -> None:
        if name not in self._loops:
            changed = asyncio.Event()
            self._loops[name] = asyncio.create_task(self._look_after(name, changed)), changed
        self._loops[name][1].set()

    async def _look_after(self, name: str, changed: asyncio.Event) -> None:
        while True:
            changed.clear()
            try:
                status = await self._reconciler.reconcile(name)
            except ApiError as error:
                if error.status != CONFLICT:
                    log.warning("could not reconcile", name=name, reason=str(error))
                rest = 0 if error.status == CONFLICT else LONGEST_PAUSE
            except Exception:  # one Experiment must not stop the others
                log.error("could not reconcile", name=name, exc_info=True)
                rest = SETTLED_PAUSE
            else:
                if status is None and not changed.is_set():
                    del self._loops[name]
                    return
                rest = SETTLED_PAUSE if status and status.is_settled else 0
            await asyncio.sleep(PAUSE)  # a status that was written wakes its own loop
            await until_set(changed, rest)

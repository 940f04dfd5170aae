"""Where a coordinator does work that blocks: on one thread, and in a child process if it needs torch.

torch takes half a gigabyte and cannot be unloaded, and a coordinator needs it only at the start of a run.

No library's child process fits. The workers of `ProcessPoolExecutor` and loky outlive a killed coordinator, and their
resource trackers write plain-text warnings into the JSON log. A `multiprocessing.Process` too leaves a tracker running
beside the coordinator, unless it is forked, which is unsafe in a process with threads.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, TypeVar

from fedcore.core.errors import FedcoreError
from fedcore.core.process import collect_rarely

T = TypeVar("T")


class TorchProcess:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # one for all runs, as they share torch's random state
        self._child: subprocess.Popen[bytes] | None = None

    async def do(self, work: Callable[[], T]) -> T:
        """Runs `work` on the thread."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def do_apart(self, work: Callable[[], T]) -> T:
        """Runs `work` in the child process, unless this process has loaded torch anyway.

        `work` must be picklable. Its pickle only ever passes between this process and its own child.
        """
        return await self.do(work if "torch" in sys.modules else lambda: self._run_in_child(work))

    def dismiss(self) -> None:
        """Ends the child after the work that is queued. Later work starts another."""
        self._thread.submit(self._stop_child)

    def _run_in_child(self, work: Callable[[], T]) -> T:
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert child.stdin
        assert child.stdout
        try:
            _send(work, child.stdin)
            result, error = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop_child()
            raise FedcoreError(
                "The coordinator's process for loading models ended in mid-work. That often means too little memory: "
                "give the coordinator more, or choose a smaller model."
            ) from None
        if error:
            raise error
        return result

    def _stop_child(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


TORCH_PROCESS = TorchProcess()


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _outcome(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except FedcoreError as error:
        return None, error
    except Exception as error:  # its class may be torch's, which the coordinator would import to unpickle it
        (plain := RuntimeError(repr(error))).add_note(traceback.format_exc())
        return None, plain


if __name__ == "__main__":
    collect_rarely()
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that what a library prints is not taken for an answer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the coordinator has gone
        while True:
            _send(_outcome(pickle.load(sys.stdin.buffer)), results)
    os._exit(0)

"""Runs the DICOM and TIFF decoders in a child process.

On a damaged file GDCM may abort or loop, and it and libtiff write to stderr from C. In a child, that costs one file.
The child is kept for the next file, and ends with its parent. The standard library's process pools are not used, as
their processes outlive a parent that is killed.
"""

import atexit
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from fedcore.core.errors import FedcoreError
from fedcore.data.readers.decoding import Decoded, UnreadableImageError, damaged, failing_with_a_reason

MAX_CPU_SECONDS = 120  # for one file
PIPE_BYTES = 2**16
READY = b"ready"
# libjpeg only prints these, and makes up the pixels that it lacks. A few extraneous bytes are an encoder's padding.
LOST_PIXELS = re.compile(r"Corrupt JPEG data: (?!\d extraneous).*|Premature end of JPEG file")
PIPE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)
Decoder = Callable[[], Decoded]


class DecoderProcess:
    _child: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # a data loader's forked worker needs a child of its own
        atexit.register(self.stop)

    def run(self, decoder: Decoder) -> Decoded:
        """Calls a picklable decoder in the child. A crash is blamed on a file only if it was that child's first."""
        with self._lock:
            outcome = (self._ask(self._child, decoder) if self._child else None) or self._ask(self._start(), decoder)
        if isinstance(outcome, Decoded):
            return outcome
        raise outcome or damaged("its decoder crashed, or ran out of time or memory")

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            _end(child)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._child = None

    def _start(self) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        assert child.stdout
        if child.stdout.read(len(READY)) != READY:  # so that a broken installation is not taken for damaged files
            _end(child)
            raise FedcoreError("The process that decodes DICOM and TIFF files did not start. Is memory short?")
        self._child = child
        return child

    def _ask(self, child: subprocess.Popen[bytes], decoder: Decoder) -> Decoded | UnreadableImageError | None:
        """The child's answer, or None if it has died."""
        assert child.stdin
        assert child.stdout
        try:
            _send(decoder, child.stdin)
            return pickle.load(child.stdout)
        except PIPE_ERRORS:
            self.stop()
            return None
        except BaseException:  # after an interrupt, this answer would be taken for the next file's
            self.stop()
            raise


DECODER_PROCESS = DecoderProcess()


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _outcome(decoder: Decoder, printed: IO[bytes]) -> Decoded | UnreadableImageError:
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # its signal ends the process, even within C code
    outcome: Decoded | UnreadableImageError
    try:
        with failing_with_a_reason():
            outcome = decoder()
    except UnreadableImageError as error:
        outcome = error
    complaint = LOST_PIXELS.search((printed.read(PIPE_BYTES) or b"").decode(errors="replace"))
    return damaged(complaint[0]) if complaint else outcome


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold a patient's image
    sys.modules["dl"] = None  # type: ignore[assignment]  # GDCM would take a user's folder for Python 2's module
    answers, (printed, printing) = os.fdopen(os.dup(1), "wb"), os.pipe()
    for end in (printed, printing):
        os.set_blocking(end, False)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(printing, stream.fileno())
    with suppress(*PIPE_ERRORS), os.fdopen(printed, "rb", buffering=0) as complaints:
        os.write(answers.fileno(), READY)
        while True:
            _send(_outcome(pickle.load(sys.stdin.buffer), complaints), answers)


if __name__ == "__main__":
    _serve()
    os._exit(0)

"""The one way out of a site: every reply and every error passes here, under the site's policy."""

import errno
from typing import Any

from fedcore.bus.messages import Failure
from fedcore.bus.values import Value
from fedcore.errors import DataError, FedcoreError, InputError
from fedcore.federation.site import Site
from fedcore.federation.tasks import Task


class Policy(Value):
    thumbnails: bool = False  # may pixels and file names leave?


class Gate:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def answer(self, task: Task[Any], site: Site) -> Value:
        if task.sends_pixels and not self._policy.thumbnails:
            raise FedcoreError("Its policy does not allow thumbnails.")
        return task.run(site)

    def failure(self, error: Exception) -> Failure:
        if isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory")):
            return Failure(message="It ran out of memory. Lower train.batchSize or model.imageSize.", may_pass=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failure(message="Its disk is full. Free some space.", may_pass=True)
        return Failure(message=self._wording(error), bad_input=isinstance(error, InputError))

    def _wording(self, error: Exception) -> str:
        if isinstance(error, DataError) and not self._policy.thumbnails:
            return "It cannot read its data. Its own log says which file, and why."
        if isinstance(error, FedcoreError):
            return str(error)
        detail = f" ({error!s:.300})" if self._policy.thumbnails else ""  # a library's message may quote anything
        return f"It failed with {type(error).__name__}{detail}. Its own log has the details."

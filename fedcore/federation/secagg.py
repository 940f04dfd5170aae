"""The hub's side of secure aggregation, in which each round is a journalled step.

A sum that may lose sites takes four rounds (Bonawitz et al. 2017): keys, shares, masked replies and unmasking. Three of
them only prepare for dropouts, so a sum that waits for every site takes one, once the sites' keys are known.

The round of masked replies has the sum's own key and task, so a site computes what it would for a plain sum.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, Generic

import numpy as np

from fedcore.bus.journal import Participation
from fedcore.bus.messages import Masking, Pairing
from fedcore.core.errors import QuorumError, SecureSumError
from fedcore.federation.run import Run
from fedcore.federation.steps import Call, RoundRunner, replies_by_site
from fedcore.privacy.secagg.fixed_point import CHECK_WORDS, Masked, apply, count_words, from_words
from fedcore.privacy.secagg.tasks import (
    AdvertiseKeys,
    AdvertiseRunKey,
    AnyMasked,
    RevealShares,
    Shares,
    ShareSecrets,
    masks_to_remove,
)
from fedcore.protocol.tasks import MIN_SITES_FOR_SMALL_GROUPS, R, Task

MAX_RESTARTS = 3  # of one sum with new secrets, before the run fails
UNMASKING_FAILED = "A secure sum did not come out: a site sent a wrong share or a wrong mask, and the masks hide which."


class SecureSum(Generic[R]):
    def __init__(self, run: Run, task: Task[R], zero: R, call: Call, needs_all: bool = False) -> None:
        self._rounds, self._public_keys, self._task, self._zero = RoundRunner(run), run.public_keys, task, zero
        self._expected = AnyMasked(words=count_words(zero))
        self._threshold = run.spec.privacy.threshold_among(len(call.sites))
        minimum = max(self._threshold, MIN_SITES_FOR_SMALL_GROUPS if task.reads_small_groups() else 0)
        self._needed = len(call.sites) if needs_all else minimum  # with fewer replies, no mask is removed
        caveat = f"A secure sum of fewer than {self._threshold} sites reveals nothing."
        self._call = replace(call, quorum=call.quorum and max(call.quorum, self._threshold), caveat=caveat)

    async def total(self, key: str) -> tuple[R, str]:
        """Returns the sum, and the key of the step that records which sites are in it.

        It starts afresh with new secrets if a needed site has lost its own, or has used them in steps that the hub has
        lost.
        """
        restarts = count(1)
        for attempt in count(1):
            attempt_key = key if attempt == 1 else f"{key}.again-{attempt}"
            if await self._rounds.is_given_up(attempt_key):
                continue
            try:
                if masking := await self._pairing(attempt_key, is_retry=attempt > 1):
                    return await self._of_all(attempt_key, masking), attempt_key
                return await self._of_survivors(attempt_key)
            except (SecureSumError, QuorumError) as error:
                needs_new_secrets = isinstance(error, SecureSumError) or SecureSumError.code in error.codes
                if not needs_new_secrets or next(restarts) > MAX_RESTARTS:
                    raise
                steps = [attempt_key + phase for phase in (".run-keys", ".keys", ".shares", "", ".unmask")]
                await self._rounds.give_up(attempt_key, steps, self._call.sites)
        raise AssertionError

    async def _pairing(self, key: str, is_retry: bool) -> Masking | None:
        """Returns the masking for a sum that waits for every site, or None for a sum that may lose some.

        It asks for the sites' keys only if the sum's round has not been opened yet. Otherwise that request would be a
        later step, whose end would tell the sites that the sum has closed too.
        """
        sites, known = self._call.sites, self._public_keys
        if not self._needed <= len(sites) == self._call.quorum:
            return None
        if terms := await self._rounds.terms(key):
            known |= terms.masking.pairing.keys if terms.masking and terms.masking.pairing else {}
            return terms.masking
        if is_retry or not known.keys() >= set(sites):
            advertised, _ = await self._collect(f"{key}.run-keys", AdvertiseRunKey(session=key), self._call)
            known |= {site: own.key for site, own in advertised.items()}
        keys = {site: known[site] for site in sites}
        pairing = Pairing(keys=keys, nonce=secrets.token_bytes(16), threshold=self._threshold)
        return Masking(session=key, peers=sorted(sites), pairing=pairing)

    async def _of_all(self, key: str, masking: Masking) -> R:
        """Holds the one round of a sum that waits for every site."""

        async def add(replies: AsyncIterator[tuple[str, Masked]]) -> R:
            total, counted = await _added(self._expected, replies)
            is_whole = counted == len(masking.peers)  # if not, the round goes on, and adds them again
            return await asyncio.to_thread(self._decoded, total.words) if is_whole else self._zero

        call = replace(self._call, masking=masking, expected=self._expected)
        return (await self._rounds.ask(key, self._task, call, type(self._zero), add))[0]

    async def _of_survivors(self, key: str) -> tuple[R, str]:
        """Holds the four rounds of a sum that may lose sites. If fewer remain than are needed, the sum is zero."""
        rounds, call, threshold = self._rounds, self._call, self._threshold
        roster, participation = await self._collect(f"{key}.keys", AdvertiseKeys(session=key), call)
        if len(roster) < self._needed:
            return self._zero, f"{key}.keys"
        share = ShareSecrets(session=key, roster=roster, threshold=threshold)
        sealed, participation = await self._collect(f"{key}.shares", share, _among_survivors(call, participation))
        if len(sealed) < self._needed:
            return self._zero, f"{key}.shares"

        async def add(replies: AsyncIterator[tuple[str, Masked]]) -> Masked:
            return (await _added(self._expected, replies))[0]

        masking = Masking(session=key, peers=sorted(sealed))
        masked_call = replace(_among_survivors(call, participation), masking=masking, expected=self._expected)
        masked, participation = await rounds.ask(key, self._task, masked_call, Masked, add)
        if len(participation.counted) < self._needed:
            return self._zero, key

        reveal = RevealShares(session=key, survivors=participation.counted, sealed=sealed)

        def unmasked(revealed: Mapping[str, Shares]) -> R:
            apply(masks_to_remove(share, reveal, revealed), words := masked.words.copy())
            return self._decoded(words)

        async def unmask(replies: AsyncIterator[tuple[str, Shares]]) -> R:
            revealed = await replies_by_site(replies)
            return await asyncio.to_thread(unmasked, revealed) if len(revealed) >= threshold else self._zero

        last = Call(participation.counted, threshold, excused=participation.counted, caveat=call.caveat, is_brief=True)
        return (await rounds.ask(f"{key}.unmask", reveal, last, type(self._zero), unmask))[0], key

    def _decoded(self, words: np.ndarray) -> R:
        if words[-CHECK_WORDS:].any():
            raise SecureSumError(UNMASKING_FAILED)
        return from_words(words, self._zero)

    async def _collect(self, key: str, task: Task[Any], call: Call) -> tuple[dict[str, Any], Participation]:
        return await self._rounds.collect(key, task, replace(call, staged=(), is_brief=True))


def _among_survivors(call: Call, participation: Participation) -> Call:
    return replace(call, sites=participation.counted, earlier=participation)


async def _added(expected: AnyMasked, replies: AsyncIterator[tuple[str, Masked]]) -> tuple[Masked, int]:
    """The sum of the masked replies, and their number."""
    total, counted = expected.zero(), 0
    async for _, reply in replies:
        total.words[:] += reply.words
        counted += 1
    return total, counted

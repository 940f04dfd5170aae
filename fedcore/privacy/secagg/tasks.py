"""The tasks before and after a masked reply, which exchange keys and shares. None of them reads the site's data."""

import secrets
from collections.abc import Mapping
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedcore.bus.codec import MalformedError
from fedcore.core.values import Value
from fedcore.privacy.csprng import KEY
from fedcore.privacy.secagg import shamir
from fedcore.privacy.secagg.client import SecAggClient
from fedcore.privacy.secagg.fixed_point import Mask, Masked
from fedcore.privacy.secagg.keys import Key, PublicKeys, Sealed, Share, agreed, pairwise_mask
from fedcore.privacy.secagg.pairwise import PairwiseClient
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import R, Task, task
from fedcore.spec.privacy import MAX_SECAGG_SITES

MAX_BYTES = 512 * MAX_SECAGG_SITES
Roster = Annotated[dict[str, PublicKeys], Field(max_length=MAX_SECAGG_SITES)]


class Phase(Task[R]):
    """The base of these tasks."""

    work: ClassVar[str] = "keys"
    allow_unmasked: ClassVar[bool] = True
    session: str

    def most_bytes(self) -> int:
        return MAX_BYTES


class RunKey(Value):
    key: Key


@task("AdvertiseRunKey")
class AdvertiseRunKey(Phase[RunKey]):
    """One public key leaves. The site masks with it in all of this run's sums that wait for every site."""

    def run(self, site: Site) -> RunKey:
        return RunKey(key=PairwiseClient.at(site).public_key())

    def validate_reply(self, reply: RunKey) -> None:
        agreed(secrets.token_bytes(KEY), reply.key)


@task("AdvertiseKeys")
class AdvertiseKeys(Phase[PublicKeys]):
    """Two fresh public keys leave."""

    def run(self, site: Site) -> PublicKeys:
        return SecAggClient.at(site).public_keys(self.session)

    def validate_reply(self, reply: PublicKeys) -> None:
        for key in (reply.sealing, reply.masking):
            agreed(secrets.token_bytes(KEY), key)


class SealedShares(Value):
    to: dict[str, Sealed]


@task("ShareSecrets")
class ShareSecrets(Phase[SealedShares]):
    """Shares of this site's seed and key leave. Each pair is encrypted for the one site that is to hold it."""

    roster: Roster
    threshold: int

    def run(self, site: Site) -> SealedShares:
        return SealedShares(to=SecAggClient.at(site).sealed_shares(self.session, self.roster, self.threshold))

    def validate_reply(self, reply: SealedShares) -> None:
        if reply.to.keys() != self.roster.keys():
            raise MalformedError("Its shares are not for the sites of this sum.")


class Shares(Value):
    of: dict[str, Share]


@task("RevealShares")
class RevealShares(Phase[Shares]):
    """A share of each survivor's seed leaves, and a share of the key of each site whose reply did not come."""

    survivors: list[str]
    sealed: dict[str, SealedShares]  # by the site that sealed them

    def run(self, site: Site) -> Shares:
        own = {peer: shares.to[site.name] for peer, shares in self.sealed.items() if site.name in shares.to}
        return Shares(of=SecAggClient.at(site).revealed_shares(self.session, self.survivors, own))


class AnyMasked(Task[Masked]):
    """Declares the shape of a masked reply, for the hub's checks. It is never sent to a site."""

    words: int

    def run(self, site: Site) -> Masked:
        raise NotImplementedError

    def zero(self) -> Masked:
        return Masked(words=np.zeros(self.words, np.int64))


def masks_to_remove(shared: ShareSecrets, asked: RevealShares, revealed: Mapping[str, Shares]) -> list[Mask]:
    """The masks left in the sum: each survivor's self-mask, and its pairwise masks with the sites that dropped out."""
    roster, masks = shared.roster, list[Mask]()
    holders = {site: index for index, site in enumerate(sorted(roster))}
    for site in asked.sealed:
        shares = [(holders[holder], given.of[site]) for holder, given in revealed.items() if site in given.of]
        secret = shamir.join(dict(shares[: shared.threshold]))
        if site in asked.survivors:
            masks.append(Mask(secret, is_added=False))
        else:
            masks += [pairwise_mask(site, secret, peer, roster[peer]) for peer in asked.survivors]
    return masks

"""A site's side of a secure sum that may lose sites: its secrets for one sum, and a record of how it has used them.

Each use is on disk before the answer leaves. So however often it is asked, and whatever restarts, a site masks only one
reply with a set of masks. For each peer it reveals a share of the self-mask's seed or of the pairwise key, never both.
"""

import secrets
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from fedcore.bus.codec import MalformedError, digest_of, pack, unpack
from fedcore.bus.messages import Masking
from fedcore.core.errors import SecureSumError
from fedcore.core.files import read_checked, write_checked
from fedcore.core.values import Value
from fedcore.privacy.csprng import KEY
from fedcore.privacy.secagg import shamir
from fedcore.privacy.secagg.fixed_point import Mask, Masked, apply, as_words
from fedcore.privacy.secagg.keys import PublicKeys, agreed, pairwise_mask, public, seal, unseal
from fedcore.protocol.site import Site

LOST = "It no longer has what it needs for this secure sum."


class Secrets(Value):
    """A site's private keys and seed for one sum, and what it has used them for."""

    format: Literal[1] = 1
    session: str
    sealing: bytes = Field(default_factory=lambda: secrets.token_bytes(KEY))
    masking: bytes = Field(default_factory=lambda: secrets.token_bytes(KEY))
    seed: bytes = Field(default_factory=lambda: secrets.token_bytes(KEY))  # of the site's own mask
    roster: dict[str, PublicKeys] | None = None
    threshold: int = 0
    sealed: dict[str, bytes] = Field(default_factory=dict)  # by the site that may open them
    peers: list[str] | None = None  # the sites with which it has masked, itself included
    reply: str | None = None  # the digest of what it has masked
    survivors: list[str] | None = None

    @property
    def public_keys(self) -> PublicKeys:
        return PublicKeys(sealing=public(self.sealing), masking=public(self.masking))


class SecAggClient:
    """Holds the secrets of one sum at a time. The next sum's secrets overwrite them."""

    def __init__(self, path: Path, site: str) -> None:
        self._path, self._site = path, site

    @classmethod
    def at(cls, site: Site) -> Self:
        return cls(site.secrets, site.name)

    def public_keys(self, session: str) -> PublicKeys:
        return (self._stored(session) or self._store(Secrets(session=session))).public_keys

    def sealed_shares(self, session: str, roster: dict[str, PublicKeys], threshold: int) -> dict[str, bytes]:
        """Shamir shares of this site's seed and masking key, each encrypted for the site that is to hold it."""
        own = self._secrets(session)
        if own.roster is None:
            keys = [key for theirs in roster.values() for key in (theirs.sealing, theirs.masking)]
            if roster.get(self._site) != own.public_keys:
                raise SecureSumError(LOST)
            check_roster(keys, len(roster), threshold)
            of_seed, of_key = (shamir.split(secret, len(roster), threshold) for secret in (own.seed, own.masking))
            sealed = {
                site: seal(agreed(own.sealing, roster[site].sealing, "from", self._site, "to", site), one + other)
                for site, one, other in zip(sorted(roster), of_seed, of_key, strict=True)
            }
            own = self._store(own, roster=roster, threshold=threshold, sealed=sealed)
        _require((own.roster, own.threshold) == (roster, threshold), "it has shared its secrets among other sites")
        return own.sealed

    def threshold(self, masking: Masking) -> int:
        return self._secrets(masking.session).threshold

    def masked(self, masking: Masking, reply: Value) -> Masked:
        """The reply in fixed point, with this site's self-mask and a pairwise mask for each peer."""
        own, peers = self._secrets(masking.session), sorted(set(masking.peers))
        roster = own.roster or {}
        _require(self._site in peers and set(peers) <= roster.keys(), "it has not shared its secrets with those sites")
        _require(len(peers) >= own.threshold, "there are fewer sites than the threshold")
        words = as_words(reply, len(peers))
        pairwise = (pairwise_mask(self._site, own.masking, peer, roster[peer]) for peer in peers if peer != self._site)
        apply([Mask(own.seed, is_added=True), *pairwise], words)
        digest = digest_of(words.view("u1").data)
        if own.reply not in (None, digest):  # the difference between two replies would be unmasked
            raise SecureSumError(LOST)
        self._store(own, peers=peers, reply=digest)
        return Masked(words=words)

    def revealed_shares(self, session: str, survivors: list[str], sealed: dict[str, bytes]) -> dict[str, bytes]:
        """This site's shares of each survivor's seed and of each dropped peer's key. `sealed` is by sender."""
        own, survivors = self._secrets(session), sorted(set(survivors))
        roster, peers = own.roster or {}, own.peers or []
        _require(self._site in survivors and set(survivors) <= set(peers), "it has masked no reply with those sites")
        _require(len(survivors) >= own.threshold, "there are fewer replies than the threshold")
        _require(own.survivors in (None, survivors), "it has given its shares for other replies")
        self._store(own, survivors=survivors)
        shares = {}
        for peer in sealed.keys() & peers:
            if both := unseal(agreed(own.sealing, roster[peer].sealing, "from", peer, "to", self._site), sealed[peer]):
                shares[peer] = both[: shamir.SHARE] if peer in survivors else both[shamir.SHARE :]
        return dict(sorted(shares.items()))

    def _secrets(self, session: str) -> Secrets:
        if (own := self._stored(session)) is None:
            raise SecureSumError(LOST)
        return own

    def _stored(self, session: str) -> Secrets | None:
        try:
            own = unpack(Secrets, read_checked(self._path) or b"")
        except MalformedError:
            return None
        return own if own.session == session else None

    def _store(self, own: Secrets, **changes: Any) -> Secrets:
        write_checked(self._path, pack(own := own.model_copy(update=changes)))
        return own


def check_roster(keys: list[bytes], sites: int, threshold: int) -> None:
    """Raises unless all keys differ, and the threshold is a majority of the sites and at least two."""
    _require(len(set(keys)) == len(keys), "two keys are the same")
    _require(max(1, sites / 2) < threshold <= sites, "the threshold is no majority of the sites")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SecureSumError(f"It will not go on with this secure sum, as {otherwise}.")

"""A site's side of a secure sum that waits for every site. Pairwise masks are then enough, as they all cancel.

Nothing is ever revealed about such masks, so one key serves a whole run, and each sum derives its own masks from it by
a nonce. The site records on disk what it has masked under each nonce, and masks nothing else under it.
"""

import secrets
from pathlib import Path
from typing import Self

from fedcore.bus.codec import digest_of
from fedcore.bus.messages import Masking
from fedcore.core.errors import SecureSumError
from fedcore.core.files import read_checked, write_checked
from fedcore.core.values import Value
from fedcore.privacy.csprng import KEY
from fedcore.privacy.secagg.client import LOST, check_roster
from fedcore.privacy.secagg.fixed_point import Mask, Masked, apply, as_words
from fedcore.privacy.secagg.keys import agreed, public
from fedcore.protocol.site import Site


class PairwiseClient:
    def __init__(self, folder: Path, site: str) -> None:
        self._folder, self._key, self._site = folder, folder / "key-v1", site

    @classmethod
    def at(cls, site: Site) -> Self:
        return cls(site.secrets.with_name("pairwise"), site.name)

    def public_key(self) -> bytes:
        if (secret := read_checked(self._key)) is None:
            write_checked(self._key, secret := secrets.token_bytes(KEY))
        return public(secret)

    def threshold(self, masking: Masking) -> int:
        assert masking.pairing
        self._secret(masking)
        return masking.pairing.threshold

    def masked(self, masking: Masking, reply: Value) -> Masked:
        pairing = masking.pairing
        assert pairing
        secret, words = self._secret(masking), as_words(reply, len(pairing.keys))
        others = {peer: key for peer, key in pairing.keys.items() if peer != self._site}
        nonce = pairing.nonce.hex()
        apply([Mask(agreed(secret, key, "mask", nonce), self._site < peer) for peer, key in others.items()], words)
        record, digest = self._folder / nonce, digest_of(words.view("u1").data).encode()
        if not record.exists():
            write_checked(record, digest)
        elif read_checked(record) != digest:  # the difference between two replies would be unmasked
            raise SecureSumError(LOST)
        return Masked(words=words)

    def _secret(self, masking: Masking) -> bytes:
        """Returns this site's private key, after checking that it can join the sum."""
        pairing = masking.pairing
        assert pairing
        if (secret := read_checked(self._key)) is None or pairing.keys.get(self._site) != public(secret):
            raise SecureSumError(LOST)
        check_roster(list(pairing.keys.values()), len(pairing.keys), pairing.threshold)
        if sorted(pairing.keys) != masking.peers:
            raise SecureSumError("It will not go on with this secure sum, as the keys are not those of its sites.")
        return secret

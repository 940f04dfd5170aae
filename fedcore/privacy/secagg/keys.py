"""The keys of one secure sum: X25519 between each pair of sites, HKDF on the shared secret, AES-GCM for shares."""

from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from fedcore.bus.codec import MalformedError
from fedcore.core.values import Value
from fedcore.privacy.csprng import KEY
from fedcore.privacy.secagg.fixed_point import Mask
from fedcore.privacy.secagg.shamir import SHARE

NONCE = bytes(12)  # each key seals one message
SEALED = 2 * SHARE + 16  # bytes

Key = Annotated[bytes, Field(min_length=KEY, max_length=KEY)]
Share = Annotated[bytes, Field(min_length=SHARE, max_length=SHARE)]
Sealed = Annotated[bytes, Field(min_length=SEALED, max_length=SEALED)]


class PublicKeys(Value):
    sealing: Key
    masking: Key


def public(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agreed(secret: bytes, peer: bytes, *purpose: str) -> bytes:
    """Derives the key that two sites share for one purpose, from one's private key and the other's public key."""
    try:
        shared = X25519PrivateKey.from_private_bytes(secret).exchange(X25519PublicKey.from_public_bytes(peer))
    except ValueError:
        raise MalformedError("A public key is one with which nothing secret can be agreed.") from None
    return HKDF(SHA256(), KEY, salt=None, info="\n".join(["fedcore secure sum 1", *purpose]).encode()).derive(shared)


def pairwise_mask(site: str, secret: bytes, peer: str, keys: PublicKeys) -> Mask:
    """The mask that two sites share. One adds it and the other subtracts it, so it cancels in the sum."""
    return Mask(agreed(secret, keys.masking, "mask"), is_added=site < peer)


def seal(key: bytes, shares: bytes) -> bytes:
    return AESGCM(key).encrypt(NONCE, shares, None)


def unseal(key: bytes, sealed: bytes) -> bytes | None:
    try:
        return AESGCM(key).decrypt(NONCE, sealed, None)
    except InvalidTag:
        return None

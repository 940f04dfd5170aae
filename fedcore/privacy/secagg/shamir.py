"""Shamir's sharing of a 32-byte secret. Any `threshold` of the shares give it, and fewer say nothing of it."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

from fedcore.privacy.csprng import KEY

PRIME = 2**256 + 297  # the first prime that is larger than every secret
SHARE = KEY + 1  # bytes


def split(secret: bytes, holders: int, threshold: int) -> list[bytes]:
    """A random polynomial's values at 1, 2, …. The secret is its value at 0."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]

    def at(x: int) -> int:
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        return value

    return [at(holder + 1).to_bytes(SHARE) for holder in range(holders)]


def join(shares: Mapping[int, bytes]) -> bytes:
    """Recovers the secret from shares, keyed by their holders' indices. Too few or a wrong one give random bytes."""
    terms = zip(_lagrange_coefficients(tuple(shares)), shares.values(), strict=True)
    return (sum(factor * int.from_bytes(share) for factor, share in terms) % PRIME).to_bytes(SHARE)[-KEY:]


@lru_cache(8)
def _lagrange_coefficients(holders: tuple[int, ...]) -> list[int]:
    """The coefficients that interpolate the polynomial at 0."""

    def factor(own: int) -> int:
        others = [other for other in holders if other != own]
        return math.prod(other + 1 for other in others) * pow(math.prod(other - own for other in others), -1, PRIME)

    return [factor(own) % PRIME for own in holders]

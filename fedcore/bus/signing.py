"""A submitter's signature on a run, which a site can check without trusting the hub."""

import base64
import hashlib
import json
import secrets
from typing import Annotated

from pydantic import Field

from fedcore.core.values import Value

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # Ed25519


class Signature(Value):
    name: Annotated[str, Field(max_length=200)]  # as the submitter claims. Only the key proves anything.
    key: Key
    mark: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.key)

    def holds_for(self, *parts: str | None) -> bool:
        """Whether this is a valid signature of the parts."""
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(bytes.fromhex(self.mark), _signed(self.name, parts))
        except InvalidSignature:
            return False
        return True


class Submitter(Value):
    """A submitter's name and private key."""

    name: str
    secret: Key = Field(default_factory=lambda: secrets.token_hex(32), repr=False)

    @property
    def key(self) -> str:
        return self.sign().key

    def sign(self, *parts: str | None) -> Signature:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        secret = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.secret))
        mark = secret.sign(_signed(self.name, parts))
        return Signature(name=self.name, key=secret.public_key().public_bytes_raw().hex(), mark=mark.hex())


def fingerprint_of(key: str) -> str:
    """Returns a digest of a public key that is short enough to read out over the telephone."""
    letters = base64.b32encode(hashlib.sha256(bytes.fromhex(key)).digest()).decode().lower()
    return "-".join(letters[start : start + 5] for start in range(0, 25, 5))


def _signed(name: str, parts: tuple[str | None, ...]) -> bytes:
    return json.dumps(["fedcore run, format 1", name, *parts]).encode()

"""A cryptographically secure random generator: AES-256 in counter mode. numpy's generators are predictable."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

KEY = 32  # bytes


class Keystream:
    def __init__(self, key: bytes | None = None) -> None:
        """By default the key comes from the operating system."""
        self._cipher = Cipher(algorithms.AES256(key or secrets.token_bytes(KEY)), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<i8")

    def uniform(self, count: int) -> np.ndarray:
        """Uniform samples in (0, 1]."""
        return ((self.words(count).view("<u8") >> 11) + 1) / 2**53

    def normal(self, count: int) -> np.ndarray:
        """Standard normal samples, by the Box-Muller transform."""
        half = -(-count // 2)
        radii = np.sqrt(-2 * np.log(self.uniform(half).astype(np.float32)))
        angles = (2 * np.pi * self.uniform(half)).astype(np.float32)
        return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]

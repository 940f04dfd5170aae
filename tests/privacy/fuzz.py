"""Damaged messages, and ones built to exhaust their reader. As a program, it reads them under caps."""

import random
import resource
import sys
from collections import Counter

import msgpack
import numpy as np

from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.training.update import Update
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.messages import MAX_ITEMS, Assignment, Failure, Masking, Notice, Pairing, Reply, SiteStatus
from fedcore.privacy.secagg.fixed_point import Masked
from fedcore.privacy.secagg.keys import PublicKeys
from fedcore.privacy.secagg.tasks import SealedShares, ShareSecrets
from fedcore.protocol.sums import check

MEMORY, SECONDS = 256 * 2**20, 120  # beyond what the program has at its start; of processor time
KEYS = PublicKeys(sealing=bytes(32), masking=bytes(32))
REF = BlobRef(scope="s", body=b"", sizes={"0" * 64: 5})
TASK = Assignment(
    run="abc123", step="s", order=1, dataset="data", classes=None, seed=0, task="Scale", parameters=REF, most_bytes=9
)
SOUND = [
    TASK.model_copy(update={"masking": Masking(session="s", peers=["a"])}),
    Masking(session="s", peers=["a"], pairing=Pairing(keys={"a": bytes(32)}, nonce=bytes(16), threshold=2)),
    Reply(outcome=REF),
    Reply(outcome=Failure(message="no")),
    Notice(still_open=[1]),
    SiteStatus(site="a", datasets=["data"]),
    Holdings(images={"train": {"cat": 1}}, empty_classes=[], skipped=0, other_classes=[]),
    Update(change={"w": np.ones((2, 3), np.float32)}, means={}, variances={"v": np.ones(2)}, loss=1, examples=1),
    Masked(words=np.arange(4)),
    ShareSecrets(session="s", roster={"a": KEYS}, threshold=2),
    SealedShares(to={"a": bytes(82)}),
]


def array(*parts):
    return msgpack.ExtType(1, msgpack.packb(parts))


ODD = [
    *(None, True, -1, 2**64 - 1, -(2**63), float("nan"), float("inf"), "", "a b\r\nPUB x 0", "../" * 9, "x" * 9999),
    *(b"\xff", [], {}, [[]], {"": None}, {1: 2}, msgpack.ExtType(9, b""), msgpack.ExtType(1, b"\x01")),
    *(array("<f8", [2**62, 0, 2**62], b""), array("<f8", [2**40], b""), array("O", [1], bytes(8)), array([], 1, 2)),
    *(array("<f8", [1] * 99, bytes(8)), array("<f8", [1], "0" * 64), array("<f8", [], 5), array("<f8", {}, bytes(8))),
]


def damaged(content, chance):
    """Returns the message with some of its bytes changed, or with one of its parts replaced."""

    def replaced(node):
        if isinstance(node, dict | list) and node and chance.random() < 0.85:
            at = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            node[at] = replaced(node[at])
            return node
        return chance.choice(ODD)

    if chance.random() < 0.6:
        protocol, tree = msgpack.unpackb(content)
        return msgpack.packb([protocol, replaced(tree)])
    start = chance.randrange(len(content))
    return content[:start] + chance.randbytes(chance.randrange(4)) + content[start + chance.choice([0, 1, 3, 9999]) :]


def bombs(size):
    """Yields messages of about `size` bytes that would take far more memory or time to parse."""
    yield b"\x91" * size
    yield b"\x92\x01\xdd\xff\xff\xff\xff"
    yield b"\x92\x01\xdd" + size.to_bytes(4) + b"\x90" * size
    yield b"\x92\x01\xdc\x04\x00" + (b"\xdd" + (size // 1024).to_bytes(4) + b"\x80" * (size // 1024)) * 1024
    yield b"\x92\x01" + (b"\xdd" + (100_000).to_bytes(4)) * 1000 + bytes(size)
    yield b"\x92\x01" + (b"\xdd" + (100_000).to_bytes(4) + b"\xa2ab" * 99_999) * (size // 300_000)
    yield msgpack.packb([1, msgpack.ExtType(1, b"\xdd" + size.to_bytes(4) + b"\x90" * size)])
    yield msgpack.packb([1, {"datasets": [0] * 120_000, "site": "a"}])
    yield msgpack.packb([1, {str(number): 0 for number in range(120_000)}])


def main():
    import psutil

    chance, outcomes = random.Random(0), Counter()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))

    def read(sound, content):
        try:
            value = unpack(type(sound), content, MAX_ITEMS)
            if isinstance(sound, Update | Masked):
                check(value, sound)
        except MalformedError as error:
            return "refused" if len(str(error)) < 1000 else sys.exit("A refusal quotes too much.")
        return "read"

    for sound in SOUND:
        outcomes.update(read(sound, damaged(pack(sound), chance)) for _ in range(3000))
    for bomb in bombs(2**24):
        assert {read(sound, bomb) for sound in SOUND} == {"refused"}
    sys.stdout.write(f"{outcomes['refused']} {outcomes['read']}")


if __name__ == "__main__":
    main()

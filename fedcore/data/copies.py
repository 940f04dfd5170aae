"""Finds copies of an image, also those that were resized or compressed again, in time that grows as n log n.

Two images are near-copies if their colours agree everywhere, and so does the pattern of their fine detail. Neither is
enough alone: one clinic's X-rays share their shading, and one camera's fundus photographs share their outline.
"""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
from PIL import Image

from fedcore.data.inventory import Inventory

DETAIL_SIDE, COLOUR_SIDE = 32, 8
COLOURS = 3 * COLOUR_SIDE**2
MIN_SIDE = 32  # a smaller image has too little detail to tell a copy from a look-alike
MIN_CORRELATION, MAX_COLOUR_DIFFERENCE = 0.8, 1.5  # of the detail; and of the colours, as a mean in levels of 255
# Locality-sensitive hashing: images are sorted by each of several random-projection hashes of their colours, and each
# image is compared with the NEIGHBOURS just before it.
HASHES, BITS, NEIGHBOURS, BATCH = 8, 32, 6, 512
MAX_FAMILY, MAX_FAMILY_SHARE = 40, 0.05  # a family above both limits is ignored: it is look-alikes, such as blank tiles
Member = TypeVar("Member", int, str)


class UnionFind(Generic[Member]):
    """Disjoint sets, each named by its smallest member. Only members that have been joined take memory."""

    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def join(self, one: Member, other: Member) -> None:
        first, second = sorted((self.name_of(one), self.name_of(other)))
        self._parents[first] = self._parents[second] = first

    def name_of(self, member: Member) -> Member:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents[parent]
            member = parent
        return member

    def sets(self) -> list[list[Member]]:
        found: dict[Hashable, list[Member]] = {}
        for member in list(self._parents):
            found.setdefault(self.name_of(member), []).append(member)
        return list(found.values())


def store_signature(inventory: Inventory, number: int, pixels: np.ndarray) -> None:
    """Stores what an image is compared by: an 8 × 8 colour thumbnail, and its fine detail at 32 × 32.

    The detail is normalised by the local contrast, so that faint parts count as much as bold ones.
    """
    if min(pixels.shape[:2]) < MIN_SIDE:
        return
    small = Image.fromarray(pixels).resize((DETAIL_SIDE, DETAIL_SIDE), Image.Resampling.BILINEAR)
    grey = np.asarray(small, np.float32).mean(axis=2)
    detail = grey - _blurred(grey)
    detail = np.rint(40 * detail / (np.sqrt(_blurred(detail**2)) + 0.5)).astype(np.int8)
    signature = small.reduce(DETAIL_SIDE // COLOUR_SIDE).tobytes() + detail.tobytes()
    inventory.run("INSERT INTO signatures VALUES (?, ?)", number, signature)


def find_families(inventory: Inventory) -> None:
    """Gives each example a `family`, which it shares with its copies and near-copies."""
    inventory.run("UPDATE entries SET family = coalesce(look, digest)")
    one_of_each = "SELECT min(id) FROM usable GROUP BY family"
    inventory.run(f"DELETE FROM signatures WHERE id NOT IN ({one_of_each})")
    unions: UnionFind[str] = UnionFind()
    for pair in _near_copies(inventory):
        unions.join(*(family for (family,) in inventory.ask("SELECT family FROM entries WHERE rowid IN (?, ?)", *pair)))
    largest = max(MAX_FAMILY, MAX_FAMILY_SHARE * inventory.count("usable"))
    names = {member: min(members) for members in unions.sets() if len(members) <= largest for member in members}
    inventory.define("family_of", lambda look: names.get(look, look))
    inventory.run("UPDATE entries SET family = family_of(family)")


def _near_copies(inventory: Inventory) -> Iterator[tuple[int, int]]:
    """Pairs of row ids whose signatures agree."""
    if (count := inventory.count("signatures")) < 2:
        return
    # Without their mean, images that all look alike still spread over the hashes.
    mean = sum(colours.sum(axis=0) for _, colours, _ in _batches(inventory, "signatures")) / count
    planes = np.random.default_rng(0).standard_normal((HASHES, COLOURS, BITS), np.float32)
    inventory.run("CREATE TABLE hashes (kind, hash, id, PRIMARY KEY (kind, hash, id)) WITHOUT ROWID")
    for ids, colours, _ in _batches(inventory, "signatures"):
        for (kind, at), code in np.ndenumerate(((colours - mean) @ planes > 0) @ (1 << np.arange(BITS))):
            inventory.run("INSERT INTO hashes VALUES (?, ?, ?)", kind, int(code), int(ids[at]))
    for kind in range(HASHES):
        in_order = f"hashes JOIN signatures USING (id) JOIN usable USING (id) WHERE kind = {kind} ORDER BY hash, look"
        for ids, colours, details in _batches(inventory, in_order, overlap=NEIGHBOURS):
            for step in range(1, NEIGHBOURS + 1):
                differences = np.abs(colours[step:] - colours[:-step]).mean(axis=1)
                for at in np.flatnonzero(differences <= MAX_COLOUR_DIFFERENCE):
                    if _correlation(details[at], details[at + step]) >= MIN_CORRELATION:
                        yield int(ids[at]), int(ids[at + step])


def _batches(inventory: Inventory, rows: str, overlap: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The ids, colours and details of the signatures. Each batch starts with the `overlap` last of the one before."""
    cursor, batch = inventory.run(f"SELECT id, signature FROM {rows}"), list[tuple[int, bytes]]()
    while more := list(islice(cursor, BATCH)):
        batch = [*batch[len(batch) - overlap :], *more]
        signatures = np.frombuffer(b"".join(signature for _, signature in batch), np.uint8).reshape(len(batch), -1)
        colours, details = signatures[:, :COLOURS].astype(np.float32), signatures[:, COLOURS:].view(np.int8)
        yield np.array([number for number, _ in batch]), colours, details


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    one, other = one.astype(np.float32), other.astype(np.float32)
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def _blurred(image: np.ndarray) -> np.ndarray:
    """The mean of each pixel's 3 × 3 neighbourhood."""
    return _BLUR @ image @ _BLUR.T


_NEAR = np.abs(np.subtract.outer(np.arange(DETAIL_SIDE), np.arange(DETAIL_SIDE))) <= 1
_BLUR = (_NEAR / _NEAR.sum(axis=1, keepdims=True)).astype(np.float32)

"""Finds the structures that a dataset's masks outline. An example is labelled with those that it has."""

from pathlib import Path

from fedcore.core.errors import DataError, listing
from fedcore.data.inventory import Inventory
from fedcore.data.readers.decoding import UnreadableImageError
from fedcore.data.readers.label_maps import MAX_STRUCTURES, WHITE, read_label_map
from fedcore.data.readers.torch_datasets import Item
from fedcore.data.resampling import Content
from fedcore.data.targets import joined

ONE = "1"


def record_mask(inventory: Inventory, number: int, source: Path | Item, image: Content) -> None:
    """Reads an example's mask, checks that it fits the image, and labels the example with its structures."""
    try:
        (mask := source.mask if isinstance(source, Item) else read_label_map(source)).check_covers(image)
        names = mask.names()
    except UnreadableImageError as error:
        raise UnreadableImageError(f"its mask cannot be used: {error}") from None
    inventory.run("UPDATE entries SET label = ?, mask_digest = ? WHERE rowid = ?", joined(names), mask.digest, number)


def with_white_as_one(inventory: Inventory) -> dict[str, str]:
    """Names the structures, and returns the name of each value in the masks.

    A binary mask may be saved with 1 or with 255. Both are named "1", so that sites agree whichever they use.
    """
    inventory.list_memberships()
    if not (found := inventory.classes()) and inventory.count("usable"):
        raise DataError("Every mask is empty. Check that the column of masks names the right files.")
    if len(found) > MAX_STRUCTURES:
        raise DataError(
            f"The masks hold {len(found):,} different values, such as {listing(found)}, and a model takes up to "
            f"{MAX_STRUCTURES} structures. Save them with one value for each, in a format without loss such as PNG."
        )
    labels = {label for (label,) in inventory.ask("SELECT DISTINCT label FROM usable")}
    names = {name: ONE if labels <= {"", ONE, str(WHITE)} else name for name in found}
    inventory.relabel(names)
    return names

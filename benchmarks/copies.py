"""How many resized or recompressed copies of real images are found, and how many different images are joined."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from fedcore.data.scanning import scan
from fedcore.spec.dataset import NONE, DatasetSpec

SETS = {"chest": "nih/*", "ham10000": "images/*", "odir": "images/*", "imagenet-nette5": "*/*"}
ORIGINALS, COPIED = 600, 300
CHANGES = [(1.0, 60), (0.5, 75), (1.5, 85)]  # the scale and the JPEG quality, which the copies take in turn


def measure() -> Iterator[Row]:
    for name, pattern in SETS.items():
        with tempfile.TemporaryDirectory() as place:
            _write(sorted(real_data(name).glob(pattern))[:ORIGINALS], Path(place, "all"))
            examples = scan(DatasetSpec(path=Path(place), patients=NONE)).examples
        units = {Path(example.file).stem: example.unit for example in examples}
        found = sum(units[f"copy{number}"] == units[f"original{number}"] for number in range(COPIED))
        sizes = Counter(unit for file, unit in units.items() if file.startswith("original"))
        yield merit(f"copies/{name}-found", found, COPIED, "copies, of those that were made")
        yield merit(f"copies/{name}-apart", len(sizes), ORIGINALS, "units, of the different files")


def _write(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for number, file in enumerate(files):
        (folder / f"original{number}.jpg").symlink_to(file)
        if number < COPIED:
            (scale, quality), image = CHANGES[number % len(CHANGES)], Image.open(file)
            resized = image.resize((round(scale * image.width), round(scale * image.height)))
            resized.save(folder / f"copy{number}.jpg", quality=quality)

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedcore.core.errors import FedcoreError
from fedcore.core.own_code import allow
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from tests.pictures import write_classes
from tests.plugins import install

IMPORTS = "import torch\nfrom torchvision import datasets, transforms\n"


def read(folder, source):
    (folder / "data.py").write_text(IMPORTS + source.replace("PHOTOS", repr(str(folder / "photos"))))
    allow([folder / "data.py"])
    freeze(scan(folder / "data.py:data"), folder)
    return Dataset(folder)


@pytest.mark.parametrize("transform", ["None", "transforms.ToTensor()", "transforms.PILToTensor()"])
def test_an_image_folder_gives_its_files_pixels_and_classes(tmp_path, transform):
    files = sorted(write_classes(tmp_path / "photos", {"cat": 3, "dog": 2}, size=8).glob("*/*"))
    data = read(tmp_path, f"data = datasets.ImageFolder(PHOTOS, {transform})")
    examples = sorted(data.examples("train", "val", "test"), key=lambda example: example.row)
    assert [one.label for one in examples] == [file.parent.name for file in files]
    np.testing.assert_equal(list(map(data.content, examples)), [np.array(Image.open(file)) for file in files])


@pytest.mark.parametrize(
    ("target", "task"),
    [
        ("n % 2", "multiclass"),
        ("n / 3", "regression"),
        ("torch.tensor([n % 2, 1])", "multilabel"),
        ("torch.eye(8)[None]", "segmentation"),
    ],
)
def test_the_targets_decide_the_task_and_a_patient_stays_in_one_split(tmp_path, target, task):
    item = f"{{'image': torch.rand(3, 8, 8), 'label': {target}, 'patient': n // 4}}"
    examples = (data := read(tmp_path, f"data = [{item} for n in range(40)]")).manifest.examples
    assert (data.manifest.task, len(examples)) == (task, 40)
    assert len({(one.row // 4, one.split) for one in examples}) == 10


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("data = datasets.ImageFolder(PHOTOS, transforms.ColorJitter(0.9))", "Take the random transforms out"),
        ("data = [(torch.zeros(3, 8, 8) - 1, 0)]", "give any normalisation as spec.model.preprocessing"),
        ("def data():\n    return datasets.ImageFolder('nowhere')", "Its dataset failed in data.py, line 4"),
        ("data = []", "must be a torch Dataset with a length above 0"),
    ],
    ids=["random", "normalised", "raises", "empty"],
)
def test_a_dataset_that_cannot_be_used_gets_a_clear_error(tmp_path, source, words):
    write_classes(tmp_path / "photos", {"cat": 1}, size=8)
    with pytest.raises(FedcoreError, match=words):
        read(tmp_path, source)


def test_a_dataset_may_come_from_a_package(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch)
    assert sorted(one.label for one in scan(Path("plugin:greys")).examples) == list("0000011111")

"""New data, as people save it: with no labels, with some, and in a table."""

import shutil

import pytest

from fedcore.core.errors import DataError
from fedcore.data.patients import count_patients
from fedcore.data.scanning import scan_unlabelled
from tests.pictures import write_classes


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"cat": 4, "dog": 2})


def digests(path):
    return sorted(one.digest for one in scan_unlabelled(path).examples)


def test_folders_of_any_shape_give_the_same_examples(photos, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for number, file in enumerate(sorted(photos.glob("*/*"))):
        (place := flat / ("2027/week 1" if number == 0 else "")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place / f"scan {'abcdef'[number]}.png")
    (flat / "notes.txt").write_text("From the new camera")
    (flat / "broken.png").write_bytes(b"none")
    assert len(digests(photos)) == 6
    assert digests(flat) == digests(photos)
    assert [one.file for one in scan_unlabelled(flat).skipped] == ["broken.png"]


@pytest.mark.parametrize(("column", "cell"), [("", ""), (",label", ","), (",label", ",cat"), (",mask", ",none.png")])
def test_a_table_needs_no_labels_and_still_tells_its_patients(photos, column, cell):
    files = sorted(file.relative_to(photos) for file in photos.glob("*/*"))
    rows = "".join(f"{file},p{number // 2}{cell}\n" for number, file in enumerate(files))
    (table := photos / "new.csv").write_text(f"file,patient{column}\n{rows}")
    examples = scan_unlabelled(table).examples
    assert (len(examples), count_patients(examples)) == (6, 3)


def test_a_table_of_texts_needs_no_labels(tmp_path):
    (table := tmp_path / "new.csv").write_text("text\nNo acute finding\nA small effusion on the left\n")
    assert (len((found := scan_unlabelled(table)).examples), found.has_texts) == (2, True)


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(DataError, match="holds no usable images"):
        scan_unlabelled(tmp_path)

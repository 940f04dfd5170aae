"""The same images, kept in the ways that people keep them."""

import os

import pytest

from fedcore.core.errors import DataError
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from tests.pictures import write_classes


@pytest.fixture
def clean(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        write_classes(tmp_path / "clean" / split, {"cat": 3, "big dog": 3}, size=4, seed=seed)
    return scan(tmp_path / "clean")


def copied(clean, folder, place):
    for number, example in enumerate(clean.examples):
        path = folder / place(example, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((folder.parent / "clean" / example.file).read_bytes())
    return folder


LONG = {"train": "Training", "val": "VALIDATION", "test": "Test"}


@pytest.mark.parametrize(
    "place",
    [
        lambda e, n: f"{LONG[e.split]}/{e.label}/2019/a b/{n}.JPG",
        lambda e, n: f"{e.split.replace('val', 'valid')}/{e.label}/\u732b \xe9{os.fsdecode(bytes([233]))} {n}",
        lambda e, n: f"photos/{e.split}/{e.label}/{n}.png",
        lambda e, n: f"{e.label}/{e.split}/{n}.png",
        lambda e, n: f"{e.split}/{e.label.title().replace(' ', '_') if e.split == 'test' else e.label}/{n}.png",
    ],
    ids=["cases", "scripts", "wrapped", "class first", "spellings"],
)
def test_folders_give_what_the_clean_ones_give(clean, tmp_path, place):
    folder = copied(clean, tmp_path / "photos", place)
    for inner in [folder, *(path for path in folder.rglob("*") if path.is_dir())]:
        (inner / "__MACOSX/cat").mkdir(parents=True)
        for name in (".DS_Store", "THUMBS.DB", "._0.png", "__MACOSX/cat/0.png"):
            (inner / name).write_bytes(b"clutter")
    manifest = scan(folder)
    assert (manifest.fingerprint(), manifest.skipped) == (clean.fingerprint(), [])


def test_links_are_followed_but_never_in_a_circle(clean, tmp_path):
    (tmp_path / "linked").mkdir()
    for split in ("train", "val", "test"):
        (tmp_path / "linked" / split).symlink_to(tmp_path / "clean" / split)
    (tmp_path / "clean/train/cat/up").symlink_to("../..")
    (tmp_path / "clean/train/cat/itself").symlink_to("itself")
    manifest = scan(tmp_path / "linked")
    assert (manifest.fingerprint(), [file for file, _ in manifest.skipped]) == (
        clean.fingerprint(),
        ["train/cat/itself"],
    )


def test_a_folder_beside_the_splits_is_named_and_is_no_class(clean, tmp_path):
    write_classes(tmp_path / "clean", {"unsorted": 1})
    manifest = scan(tmp_path / "clean")
    assert (manifest.fingerprint(), [file for file, _ in manifest.skipped]) == (clean.fingerprint(), ["unsorted"])


def test_a_train_may_be_a_class_but_a_split_beside_classes_is_refused(tmp_path):
    write_classes(tmp_path, {"train": 1, "valid": 1, "bus": 1})
    assert {example.label for example in scan(tmp_path).examples} == {"train", "valid", "bus"}
    write_classes(tmp_path / "test", {"bus": 1})
    with pytest.raises(DataError, match=r'test looks like a split.*called "train"'):
        scan(tmp_path)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label,split", "images/\xc9ye{n}.png,{label},{split}"),
        ("Cohort 7\r\n\r\nDiagnosis;Set;File Name", "{label};{split};.\\IMAGES\\e\u0301ye{n}.PNG\r\n;;"),
        ("path\tclass\tsplit", "C:\\Users\\x\\Old photos\\images\\\xc9ye{n}.png\t{label}\t{split}"),
        ("image_id,dx,notes,split", '\xc9ye{n},{label},"a, b",{split}'),
    ],
    ids=["plain", "excel", "windows paths", "ids"],
)
def test_a_table_gives_what_the_folders_give(clean, tmp_path, header, row):
    folder = copied(clean, tmp_path / "photos", lambda e, n: f"images/\xc9ye{n}.png")
    rows = [row.format(n=n, **example._asdict()) for n, example in enumerate(clean.examples)]
    (folder / "labels.csv").write_text("\r\n".join([header, *rows]), "utf-8-sig", newline="")
    for given in (folder, folder / "labels.csv"):
        freeze(manifest := scan(given), tmp_path / "run")
        assert (manifest.fingerprint(), manifest.skipped, manifest.warnings) == (clean.fingerprint(), [], [])
    assert Dataset(tmp_path / "run").image(manifest.examples[0]).shape == (4, 4, 3)


@pytest.mark.parametrize("header", ["", "Befund;Datei\n"])
def test_two_columns_of_which_one_names_images_need_no_known_header(tmp_path, header):
    write_classes(tmp_path, {"cat": 2})
    (table := tmp_path / "a.csv").write_text(f"{header}ill;cat/0-0.png\nwell;cat/0-1.png\n")
    assert {e.file: e.label for e in scan(table).examples} == {"cat/0-0.png": "ill", "cat/0-1.png": "well"}


def test_a_row_is_never_given_another_folders_image(tmp_path):
    write_classes(tmp_path, {"cat": 1, "dog": 2})
    rows = ["file,label", "dog/0-1.png,dog", "cat/0-1.png,cat", "0-0.png,cat", "D:\\x\\cat\\0-1.png,cat"]
    (table := tmp_path / "a.csv").write_text("\n".join(rows))
    assert [(place, reason[:42]) for place, reason in scan(table).skipped] == [
        ("line 3 (cat/0-1.png)", f"there is no such file in {tmp_path}"[:42]),
        ("line 4 (0-0.png)", "it could be any of cat/0-0.png, dog/0-0.pn"),
        ("line 5 (D:\\x\\cat\\0-1.png)", f"there is no such file in {tmp_path}"[:42]),
    ]


def test_a_sample_takes_the_classes_in_turn_and_opens_no_other_file(tmp_path):
    write_classes(tmp_path, {"cat": 40, "dog": 40, "fox": 2}, size=4)
    opened = []
    sample = scan(tmp_path, progress=lambda done, total: opened.append(done), limit=12)
    assert sorted(example.label for example in sample.examples) == ["cat"] * 5 + ["dog"] * 5 + ["fox"] * 2
    assert len(opened) == 12
    assert set(sample.examples) < set(scan(tmp_path).examples)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path: photos\nclases: {a: b}", 'line 2: clases is not a field. Did you mean "classes"?'),
        ("path: photos\npatients: '(\\d'", "line 2: patients is no regular expression"),
        ("path: photos\npatients: 'p(\\d+)'", "finds no patient in paths such as cat/0-0.png"),
        ("path: photos\nencoding: hex", 'encoding cannot be "hex"'),
        ("path: photos\ncolumns: {label: x}", "is not a table"),
        ("path: elsewhere", "elsewhere does not exist"),
        ("metadata: {name: a}\nspec: {}", "is an Experiment"),
    ],
)
def test_a_wrong_dataset_file_says_why(tmp_path, text, message):
    write_classes(tmp_path / "photos", {"cat": 2})
    (file := tmp_path / "data.yaml").write_text(text)
    with pytest.raises(DataError) as caught:
        scan(file)
    assert message in str(caught.value)

"""Datasets as they are published: tables beside folders, and columns that must be told by what they hold."""

import json
import os
from collections import Counter

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedcore.core.errors import DataError
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Skipped, grouped
from fedcore.data.scanning import open_scan, scan
from fedcore.data.targets import joined, number_in, parts_of, separator_in
from fedcore.local.sources import Sources
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.loading import load_experiment
from tests.commands import fedcore
from tests.harness import experiment_of
from tests.pictures import dicom, write_classes, write_noise

ROWS = 12


def download(folder, header, row, place="images/{n}.png", name="labels.csv", numbers=range(ROWS)):
    """A table and its images. `row` gives the cells of image n."""
    for n in numbers:
        write_noise(folder / place.format(n=n), n)
    (folder / name).write_text("\n".join([header, *map(row, numbers)]))
    return folder


def labels_of(manifest):
    return {int(example.file.split("/")[-1].split(".")[0]): example.label for example in manifest.examples}


def with_file(folder, text):
    (file := folder / "dataset.yaml").write_text(text)
    return scan(file)


def answered(source):
    """The question that the data raises, and the manifest from the dataset file that the question prints."""
    with pytest.raises(DataError) as caught:
        scan(source)
    lines = [line.strip() for line in str(caught.value).splitlines() if line.startswith("    ")]
    return str(caught.value), with_file(source if source.is_dir() else source.parent, "\n".join(lines))


def kind(n):
    return ("ill", "well")[n % 2]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Image Index,Finding Labels,Size[w,h],Spacing[x,y]", lambda n: f"{n}.png,{kind(n)},9,9,0.1{n},0.1{n}"),
        ("file,x,y,class", lambda n: f"{n}.png,{n % 3},{n % 3},{kind(n)}"),
        ("id,label", lambda n: f"{n},{kind(n)}"),
        (",Aufnahme,Alter,label", lambda n: f"{n + 50},{n}.png,4{n},{kind(n)}"),
        ("image_id,path,diagnosis", lambda n: f"{n},images/{n}.png,{kind(n)}"),
        ("image,ill,well", lambda n: f"{n},{1.0 - n % 2},{float(n % 2)}"),
        ("image,ill,well", lambda n: f"{n},{'x' * (1 - n % 2)},{'x' * (n % 2)}"),
        ("file,target,category", lambda n: f"{n}.png,0.{n}5,{kind(n)}"),
        ("file,label,set", lambda n: f"{n}.png,{kind(n)},batch {n % 3}"),
        ("path,label", lambda n: f"../input/eyes/images/{n}.png,{kind(n)}"),
        ("path,label", lambda n: f"Eyes-v1/images/{n}.png,{kind(n)}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_columns_are_chosen_by_what_they_hold(tmp_path, header, row):
    manifest = scan(download(tmp_path, header, row))
    assert (labels_of(manifest), manifest.skipped, manifest.task) == (
        {n: kind(n) for n in range(ROWS)},
        [],
        "multiclass",
    )


@pytest.mark.parametrize("last", ["Total,6,6,", "```", ",%,%,name"])
def test_a_row_of_totals_or_units_changes_no_choice_of_columns(tmp_path, last):
    clean = scan(download(tmp_path, "image,A,B,centre", lambda n: f"{n},{n % 2}e0,{1 - n % 2},{'xy'[n // 6]}"))
    (tmp_path / "labels.csv").write_text(f"{(tmp_path / 'labels.csv').read_text()}\n{last}")
    assert (scan(tmp_path).examples, {example.site for example in clean.examples}) == (clean.examples, {"x", "y"})


def test_a_table_beside_folders_is_read_and_unlabelled_held_out_rows_are_left_out(tmp_path):
    folder = tmp_path / "eyes" / "eyes"
    download(folder, "id_code,diagnosis", lambda n: f"{n},{n % 3}", "train_images/{n}.png", "train.csv")
    download(folder, "id_code", str, "test_images/{n}.png", "test.csv")  # the same names again
    (folder / "sample_submission.csv").write_text("id_code,diagnosis\n" + "".join(f"{n},0\n" for n in range(ROWS)))
    manifest = scan(tmp_path / "eyes")
    assert {e.file: e.label for e in manifest.examples} == {f"train_images/{n}.png": str(n % 3) for n in range(ROWS)}
    assert {example.split for example in manifest.examples} == {"train", "val", "test"}


def test_a_broken_table_is_refused_and_never_passed_over(tmp_path):
    download(tmp_path / "images", "file,label", lambda n: '"' * (n == ROWS - 1) + f"{n},a", "part{n}/{n}.png")
    (texts := tmp_path / "texts").mkdir()
    (texts / "train.csv").write_text("text,label\nx,a\ny,b\n")
    (texts / "valid.csv").write_text('text,label\n"z,a\n')
    for folder in tmp_path / "images", texts:
        with pytest.raises(DataError, match="a quote is not closed"):
            scan(folder)


def test_a_name_is_found_at_any_depth_and_never_means_a_mask(tmp_path):
    download(tmp_path, "file,label,mask", lambda n: f"{n},{kind(n)},{n}", "part_{n}/a/images/{n}.jpg")
    for n in range(ROWS):
        write_noise(tmp_path / "masks" / f"{n}.png", 100 + n)
    manifest = with_file(tmp_path, "path: .\ncolumns: {label: label, mask: mask}")
    assert {(e.file, e.mask) for e in manifest.examples} == {
        (f"part_{n}/a/images/{n}.jpg", f"masks/{n}.png") for n in range(ROWS)
    }


def test_a_table_that_repeats_the_class_folders_hides_no_image_and_one_that_contradicts_them_is_a_question(tmp_path):
    write_classes(tmp_path, {"cat": 3, "dog": 3}, size=4)
    (table := tmp_path / "predictions.csv").write_text("file,label\ncat/0-0.png,cat\ndog/0-0.png,dog\n")
    assert len(scan(tmp_path).examples) == 6
    table.write_text(table.read_text() + "dog/0-1.png,cat\n")
    asked, by_table = answered(tmp_path)
    assert ("layout: folders" in asked, Counter(e.label for e in by_table.examples)) == (True, {"cat": 2, "dog": 1})
    assert len(with_file(tmp_path, "path: .\nlayout: folders").examples) == 6


@pytest.mark.parametrize("cell", ["a|b", "b | a", "a;b", '"a, b"', "a b", "\"['a', 'b']\""])
def test_a_cell_may_list_several_labels(tmp_path, cell):
    manifest = scan(download(tmp_path, "file,label", lambda n: f"{n}.png,{('a', 'b', cell)[n % 3]}"))
    assert (manifest.task, labels_of(manifest)) == ("multilabel", {n: ("a", "b", "a|b")[n % 3] for n in range(ROWS)})


@pytest.mark.parametrize(
    "names", [["Carcinoma, NOS", "Adenoma, NOS", "Carcinoma"], ["mild left", "mild right", "severe left", "mild"]]
)
def test_a_comma_or_a_space_may_be_part_of_a_name(names):
    assert separator_in(dict.fromkeys(names, 5)) is None


@given(st.sets(st.text("abc Ü-", min_size=1).map(str.split).map(" ".join).filter(bool), min_size=1))
def test_joined_labels_come_back(labels):
    assert set(parts_of(joined(labels), "|")) == labels


def test_columns_of_several_labels_are_a_question_whose_answer_reads_them(tmp_path):
    asked, manifest = answered(download(tmp_path, "file,A,B", lambda n: f"{n}.png,{n % 2},{n // 2 % 2}"))
    assert "one of several labels: A, B" in asked
    assert (manifest.task, labels_of(manifest)) == (
        "multilabel",
        {n: ("", "A", "B", "A|B")[n % 4] for n in range(ROWS)},
    )


def test_init_fits_its_experiment_to_several_labels(tmp_path):
    download(tmp_path, "file,label", lambda n: f"{n}.png,{('a', 'b', 'a|b')[n % 3]}")
    fedcore("init", ".", cwd=tmp_path)
    spec = load_experiment(tmp_path / "experiment.yaml").spec
    assert (spec.train.select_by, spec.train.class_weights) == ("auroc", False)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.xlsx", b"PK\x03\x04 and no more", "a workbook that cannot be read"),
        ("labels.csv", "scan,label\n".encode("utf-32"), "labels.csv"),
        ("labels.csv", b'scan,label\nbatch1/0.png,a\nbatch2/1.png,"b\n', "a quote is not closed"),
    ],
)
def test_folders_do_not_become_classes_because_the_table_beside_them_is_damaged(tmp_path, name, content, cause):
    for number in range(4):
        write_noise(tmp_path / f"batch{1 + number % 2}/{number}.png", number)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        scan(tmp_path)
    assert scan(DatasetSpec(path=tmp_path, layout="folders")).classes() == {"batch1", "batch2"}


def test_blanks_and_doubts_are_skipped_until_the_dataset_file_says_what_they_mean(tmp_path):
    download(tmp_path, "file,A,B", lambda n: f"{n}.png," + ("1.0,0.0", "-1.0,1.0", ",", "1.0,")[n % 4])
    plain = with_file(tmp_path, "path: .\ncolumns: {labels: [A, B]}")
    assert (set(labels_of(plain).values()), len(plain.skipped)) == ({"A"}, 6)
    told = with_file(tmp_path, "path: .\ncolumns: {labels: [A, B]}\nclasses: {-1: 1, '': 0}")
    assert labels_of(told) == {n: ("A", "A|B", "", "A")[n % 4] for n in range(ROWS)}
    one = with_file(tmp_path, "path: .\ncolumns: {label: A}\nclasses: {1: ill, -1: well, '': well}")
    assert (labels_of(one), one.warnings) == ({n: ("ill", "well", "well", "ill")[n % 4] for n in range(ROWS)}, [])


def test_scores_are_a_question_whose_answer_reads_them_as_numbers(tmp_path):
    asked, manifest = answered(download(tmp_path, "file;label", lambda n: f"{n}.png;{n},5") / "labels.csv")
    assert "holds scores" in asked
    assert (manifest.task, sorted(e.value for e in manifest.examples)) == ("regression", [n + 0.5 for n in range(ROWS)])


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_comes_back_and_an_ambiguous_one_does_not(number):
    assert (number_in(repr(number)), number_in("1,234"), number_in("inf")) == (number, None, None)


def test_a_missing_label_and_numbered_splits_are_asked_for_in_turn(tmp_path):
    download(tmp_path, ",file,tumour,split", lambda n: f"{n},{n}.png,{n % 2},{int(n < 2)}")
    with pytest.raises(DataError, match=r"has the columns file, tumour, split.*\n.*\n +columns: \{label: tumour\}"):
        scan(tmp_path)
    (file := tmp_path / "first.yaml").write_text("path: labels.csv\ncolumns: {label: tumour}")
    asked, manifest = answered(file)
    assert '"0" in the column split' in asked
    assert {e.file for e in manifest.examples if e.split == "test"} == {"images/0.png", "images/1.png"}
    assert len(with_file(tmp_path, "path: labels.csv\ncolumns: {label: tumour, split: none}").examples) == ROWS


def test_where_selects_rows_and_a_value_that_no_row_has_is_refused(tmp_path):
    download(
        tmp_path, "file,label,view,sex", lambda n: f"{n}.png,{kind(n)},{('PA', 'ap ', 'LAT')[n % 3]},{'F' * (n < 2)}"
    )
    manifest = with_file(tmp_path, "path: .\nwhere: {view: [PA, AP]}\ncolumns: {groups: sex}")
    assert (sorted(labels_of(manifest)), manifest.skipped) == ([n for n in range(ROWS) if n % 3 < 2], [])
    assert Counter(e.groups for e in manifest.examples) == {(("sex", "F"),): 2, (): 6}
    with pytest.raises(DataError, match=r'no row whose view is "LATT"\. Did you mean "LAT"'):
        with_file(tmp_path, "path: .\nwhere: {view: LATT}")


def test_a_column_of_sites_needs_no_number_of_sites(tmp_path):
    download(tmp_path, "file,label,hospital", lambda n: f"{n}.png,{kind(n)},{('Oslo', 'oslo', 'Riga', 'Oslo')[n % 4]}")
    spec = experiment_of().spec.model_copy(update={"participation": type(experiment_of().spec.participation)()})
    sources = Sources.given(spec, tmp_path, None, None, [], None)
    (tmp_path / ".sources").write_text(sources.as_json())
    shares = Sources.load(tmp_path / ".sources").scan(spec, lambda name: lambda done, total: None)
    assert {site: sorted(labels_of(share)) for site, share in shares.items()} == {
        "Oslo": [n for n in range(ROWS) if n % 4 != 2],
        "Riga": [2, 6, 10],
    }
    assert "--data " + str(tmp_path) + " --out" in fedcore("init", tmp_path, cwd=tmp_path).stderr


def workbook(path, **sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_workbook_gives_what_its_csv_file_gives(tmp_path):
    clean = scan(download(tmp_path, "id,label,patient", lambda n: f"{n},{n % 2},{n // 2}"))
    (tmp_path / "labels.csv").unlink()
    rows = [["Cohort 7"], [], [None, "id", "label", "patient"], *([None, n, float(n % 2), n // 2] for n in range(ROWS))]
    workbook(tmp_path / "labels.xlsx", Notes=[["Read me"]], Labels=rows)
    (tmp_path / "~$labels.xlsx").write_bytes(b"lock")
    assert scan(tmp_path).examples == clean.examples
    workbook(tmp_path / "labels.xlsx", Old=rows[:5], New=rows)
    with pytest.raises(DataError, match="the sheets Old, New could each be the table"):
        scan(tmp_path)
    assert with_file(tmp_path, "path: labels.xlsx\nsheet: New").examples == clean.examples


def test_a_workbooks_texts_are_served(tmp_path):
    workbook(tmp_path / "notes.xlsx", Sheet=[["label", "text"], ["a", "two\nlines"], [True, 7]])
    freeze(manifest := scan(tmp_path / "notes.xlsx"), tmp_path / "run")
    assert {Dataset(tmp_path / "run").text(e): e.label for e in manifest.examples} == {"two\nlines": "a", "7": "TRUE"}


@pytest.mark.parametrize("place", ["test/{n}.png", "test/images/{n}.png"])
def test_held_out_images_without_labels_are_no_class_and_the_test_is_carved_from_the_rest(tmp_path, place):
    write_classes(tmp_path / "train", {"cat": 10, "dog": 10}, size=4)
    for n in range(5):
        write_noise(tmp_path / place.format(n=n), n)
    manifest = scan(tmp_path)
    assert {e.label for e in manifest.examples if e.split == "test"} == {"cat", "dog"}
    assert (len(manifest.examples), manifest.empty_classes, manifest.warnings) == (20, [], [])
    assert ["has no label" in reason for _, reason in manifest.skipped] == [True] * 5


@pytest.mark.parametrize("place", ["{label}/{n}_mask.png", "{label}/masks/{n}.jpg", "GT/{label}-{n}.png"])
def test_masks_among_the_images_are_no_examples_but_photographs_of_masks_are(tmp_path, place):
    write_classes(tmp_path, {"mask": 4, "no_mask": 4}, size=64)
    for label, n in np.ndindex(2, 4):
        (path := tmp_path / place.format(label=("mask", "no_mask")[label], n=n)).parent.mkdir(exist_ok=True)
        disc = np.hypot(*(np.indices((128, 128)) - 60 - n)) < 20 + 9 * label
        Image.fromarray(255 * disc.astype(np.uint8)).save(path)
    manifest = scan(tmp_path)
    assert (Counter(e.label for e in manifest.examples), manifest.empty_classes) == ({"mask": 4, "no_mask": 4}, [])


def test_files_that_are_skipped_for_one_reason_take_one_line():
    skipped = [*(Skipped(f"{n}.png", "it is empty") for n in range(190)), Skipped("a", "one"), Skipped("b", "two")]
    assert grouped(skipped, at_most=2) == [
        "190 (0.png, 1.png, 2.png and 187 more): it is empty.",
        "a: one.",
        "1 for other reasons (b).",
    ]


def test_data_check_says_how_it_read_a_table(tmp_path):
    download(tmp_path, "lesion_id,image_id,dx,sex", lambda n: f"L{n // 2},{n},{kind(n // 2)},{'FM'[n % 2]}")
    assert json.loads(fedcore("data", "check", tmp_path, "--json").stdout)["read"] == [
        "In labels.csv, the image is from image_id, the class from dx, the patient from lesion_id.",
        "For figures by group, write columns: {groups: [sex]} in a dataset file.",
        "12 examples are of 6 patients, each of whom is in one split.",
    ]


def test_init_sees_the_classes_of_all_the_sites(tmp_path):
    write_classes(tmp_path / "oslo", {"cat": 10}, size=8)
    write_classes(tmp_path / "riga", {"Cat": 10, "dog": 2}, size=8, seed=1)
    done = fedcore("init", "--site", "a=oslo", "--site", "b=riga", cwd=tmp_path)
    written = (tmp_path / "experiment.yaml").read_text()
    assert ("For 22 images in 2 classes" in written, "is 10 times the smallest" in written) == (True, True)
    assert "--site a=oslo --site b=riga" in done.stderr


def test_a_series_of_slices_is_a_question_whose_answer_keeps_it_in_one_split(tmp_path):
    for series, n in np.ndindex(6, 3):
        pixels = np.random.default_rng([series, n]).integers(0, 4000, (4, 4), np.uint16)
        content = dicom(pixels, SeriesInstanceUID=f"1.2.{series}", ImagePositionPatient=[0, 0, n])
        (folder := tmp_path / kind(series)).mkdir(exist_ok=True)
        (folder / f"IM{3 * series + n}").write_bytes(content)
    asked, manifest = answered(tmp_path)
    assert ("is one of 3 slices of a DICOM series" in asked, manifest.has_deep_images) == (True, True)
    assert len({(int(e.file.partition("IM")[2]) // 3, e.unit, e.split) for e in manifest.examples}) == 6


def test_a_series_in_a_folder_whose_name_is_not_unicode_is_a_question_too(tmp_path):
    (folder := tmp_path / "ill" / os.fsdecode(b"M\xfcller")).mkdir(parents=True)
    for n in range(3):
        content = dicom(np.full((4, 4), n, np.uint16), SeriesInstanceUID="1.2", ImagePositionPatient=[0, 0, n])
        (folder / f"IM{n}").write_bytes(content)
    with pytest.raises(DataError, match="slices: stacked"):
        scan(tmp_path)


def test_a_group_whose_numbers_are_in_doubt_is_refused(tmp_path):
    download(tmp_path, "file,label,grams", lambda n: f'{n}.png,{"ab"[n % 2]},"{900 + 50 * n:,}"')
    with pytest.raises(DataError, match=r'grams holds "1,000", whose comma may mark thousands or decimals'):
        with_file(tmp_path, "path: .\ncolumns: {groups: grams}")


def test_a_patients_number_is_one_patient_however_a_spreadsheet_wrote_it(tmp_path):
    written = ["81", "81.0", '"81,00"', "8.1E+01", "\uff18\uff11", "810", "8.1", "81.1"]
    download(tmp_path, "file,label,patient", lambda n: f"{n}.png,a,{written[n]}", numbers=range(len(written)))
    assert sorted(Counter(e.patient for e in scan(tmp_path).examples).values()) == [1, 1, 1, 5]
    assert len({e.patient for e in scan(tmp_path, by_hash_alone=True).examples}) == len(written)


def test_the_advice_on_naming_0_and_1_can_be_followed(tmp_path):
    download(tmp_path, "file,covid", lambda n: f"{n}.png,{n % 2}")
    (file := tmp_path / "dataset.yaml").write_text(start := "path: .\ncolumns: {label: covid}\n")
    with open_scan(file) as scanned:
        (advice,) = (note for note in scanned.notes if note.startswith("The classes are 0 and 1"))
    named = with_file(tmp_path, start + advice.partition("write ")[2].removesuffix("."))
    assert labels_of(named) == {n: ("no covid", "covid")[n % 2] for n in range(ROWS)}

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.core.errors import DataError
from fedcore.core.text import text_in
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.partition import Sharding
from fedcore.data.readers.tables import rows_of
from fedcore.data.scanning import scan

TEXTS = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)
CLEAN = 'text,label\ncaf\xe9 au lait,drink\n"tea, hot",drink\nbread,food\n'


@given(
    st.lists(TEXTS, min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
)
def test_any_text_that_the_csv_module_writes_comes_back(tmp_path_factory, texts, separator, encoding):
    with (path := tmp_path_factory.mktemp("table") / "a.csv").open("w", encoding=encoding, newline="") as sink:
        csv.writer(sink, delimiter=separator).writerows([["Label", " Text"], *(["x", text] for text in texts)])
    assert [row.cells["text"] for row in rows_of(path, "text", "label")] == texts


def test_bad_rows_are_skipped_by_their_line_and_given_splits_are_kept(tmp_path):
    lines = [
        "text,label,split",
        '"two\nlines",a,test',
        "one, unquoted,a,train",
        ",a,train",
        " ,,",
        "x,,val",
        "y,b,holdout",
        "z,b,val",
    ]
    (tmp_path / "notes.csv").write_text("\n".join(lines))
    manifest = scan(tmp_path)
    assert sorted((example.label, example.split) for example in manifest.examples) == [("a", "test"), ("b", "val")]
    assert [(line, why[:16]) for line, why in manifest.skipped] == [
        ("line 4", "it has 4 cells, "),
        ("line 5", "its text is empt"),
        ("line 7", "its label is emp"),
        ("line 8", "its split is not"),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        "sep=;\r\nText;Label\r\ncaf\xe9 au lait;drink\r\ntea, hot;drink\r\nbread;food\r\n".encode("cp1252"),
        'A "menu\n\n,Sentence,Class,\n,cafe\u0301 au lait ,drink,\n,,,\n,"tea, hot",drink\n,bread,food'.encode(),
        'text, label\rcaf\xe9 au lait, drink\r"tea, hot", drink\rtext, label\rbread, food'.encode("utf-8-sig"),
        "n\tlabel\treview\n\tdrink\tcaf\xe9 au lait\n\tDrink \ttea, hot\n\tfood\tbread\n4\tN/A\tx\n\t4\tTotal:".encode(
            "utf-16"
        ),
        CLEAN.encode("utf-16-le"),
    ],
    ids=["excel", "titled", "joined", "unicode text", "no mark"],
)
def test_texts_are_the_same_however_a_spreadsheet_saved_them(tmp_path, saved):
    found = []
    for name, content in [("clean", CLEAN.encode()), ("saved", saved)]:
        (path := tmp_path / f"{name}.csv").write_bytes(content)
        freeze(scan(path), tmp_path / name)
        data = Dataset(tmp_path / name)
        found.append({(data.text(example), example.label, example.split) for example in data.manifest.examples})
    assert found[0] == found[1]
    assert {row[:2] for row in found[1]} == {("caf\xe9 au lait", "drink"), ("tea, hot", "drink"), ("bread", "food")}


def test_an_assumed_encoding_is_shown_and_a_dataset_file_overrules_it(tmp_path):
    (tmp_path / "a.csv").write_bytes("Zdanie;Klasa\nx;\u0142an\n".encode("cp1250"))
    (file := tmp_path / "a.yaml").write_text("path: a.csv\ncolumns: {text: zdanie, label: klasa}\n")
    assert 'read as Windows-1252: line 2 then has "x;\xb3an"' in scan(file).warnings[0]
    file.write_text(file.read_text() + "encoding: cp1250")
    freeze(manifest := scan(file), tmp_path / "run")
    (example,) = manifest.examples
    assert (example.label, Dataset(tmp_path / "run").text(example), manifest.warnings) == ("\u0142an", "x", [])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("text;label\r\nni\xf1o \u72ac;\u20ac5", "utf-8"),
        ("text\tlabel\ncat \xc6r\xf8\t\u20ac5\n", "cp1252"),
        ("caf\xe9", "cp1252"),
        ("text,label\nj\xe4\xe4\xe4\xe4r,\u201cIRM\xc3\u201d\n", "cp1252"),
        ("encoding: cp1252\nclasses: {caf\xe9: tea}\n", "utf-8"),
        ("file,label\r\n1.jpg,\u732b\r\n2.jpg,d\xe9j\xe0 vu\r\n", "utf-16-be"),
    ],
)
def test_short_files_that_mislead_detection_are_decoded(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert text_in(path) == text


@pytest.mark.parametrize(
    ("row", "quoted"),
    [
        ("\u043a\u043e\u0448\u043a\u0430,a".encode("cp1251"), "\xea\xee\xf8\xea\xe0,a"),
        (b"\xc3\xa9,\xe9", "\xc3\xa9,\xe9"),
    ],
    ids=["cyrillic", "damaged utf-8"],
)
def test_another_encoding_is_never_read_without_a_warning_that_quotes_it(tmp_path, row, quoted):
    (path := tmp_path / "a.csv").write_bytes(b"text,label\n" + row)
    assert f'line 2 then has "{quoted}". If that is wrong, name its "encoding"' in scan(path).warnings[0]


def test_a_folder_of_tables_named_as_splits_keeps_them(tmp_path):
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.tsv").write_text(f"text\tlabel\n{split} text\ta\n")
    freeze(scan(tmp_path), tmp_path / ".run")
    data = Dataset(tmp_path / ".run")
    texts = {example.split: data.text(example) for example in data.manifest.examples}
    assert texts == {"train": "train text", "val": "dev text", "test": "test text"}


def test_a_quote_in_a_tsv_may_be_just_a_character(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"Well" he said\ta\n')
    assert next(rows_of(path, "text")).cells["text"] == '"Well" he said'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Satz,Klasse\nx,a", 'has the columns Satz, Klasse. Its header must name one "label", and one "file" or'),
        (b"review,class,category\nx,a,b", 'the columns class, category could each be the label. Call one "label"'),
        (b"text,label,Label\nx,a,b", "could each be the label"),
        (b"file,patient\n1.jpg,p1", 'has the columns file, patient. Its header must name one "label"'),
        (b"Set;Datei\ntrain;1.jpg", 'has the columns Set, Datei. Its header must name one "label"'),
        (b"PK\x03\x04", "is a workbook"),
        (b"GIF89a\0\0,\0", "is not text"),
        (b'text,label\nx,a\n"open,b\ny,a', "line 3: a quote is not closed"),
        (b"\xef\xbb\xbftext,label\ncaf\xe9,a\n", 'line 2: it is not UTF-8.*"encoding"'),
        (b"text,label\n\x81\x8d,a\n", 'line 2: it is not UTF-8.*"encoding"'),
        (b"text,label\n", "holds no usable texts"),
        (b"", "is empty. Its header must name"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        scan(path)


def test_overlapping_shards_repeat_training_examples_alone(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{n},{n % 2}\n" for n in range(400)))
    whole = scan(path)
    plain, overlapping = (Sharding.parse(split).partition(whole, 200, seed=0) for split in ("iid", "overlap:5"))
    for fewer, more in zip(plain, overlapping, strict=True):
        assert set(fewer.examples) <= set(more.examples)
        assert len(set(more.examples)) == len(more.examples)
        assert {example.split for example in set(more.examples) - set(fewer.examples)} <= {"train"}
    trained_on = [sum(e.split == "train" for hand in hands for e in hand.examples) for hands in (plain, overlapping)]
    assert 4.8 < trained_on[1] / trained_on[0] <= 5

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.data.dataset import scan
from fedcore.data.shards import Sharding
from fedcore.data.tables import rows_of
from fedcore.errors import DataError

TEXTS = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)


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
        "y,b,dev",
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


def test_a_quote_in_a_tsv_may_be_just_a_character(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"Well" he said\ta\n')
    assert rows_of(path, "text")[0].cells["text"] == '"Well" he said'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"sentence,label\nx,a",
            'has the columns sentence, label. Its first line must name one "text" and one "label"',
        ),
        (b'text,label\nx,a\n"open,b\ny,a', "line 3: a quote is not closed"),
        (b"text,label\ncaf\xe9,a", "line 2: it is not UTF-8"),
        (b"text,label\n", "holds no usable texts"),
        (b"", "is empty. Its first line must name"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        scan(path)


def test_overlapping_shards_repeat_training_examples_alone(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{n},{n % 2}\n" for n in range(400)))
    whole = scan(path)
    plain, overlapping = (Sharding.parse(split).deal(whole, 200, seed=0) for split in ("iid", "overlap:5"))
    for fewer, more in zip(plain, overlapping, strict=True):
        assert set(fewer.examples) <= set(more.examples)
        assert len(set(more.examples)) == len(more.examples)
        assert {example.split for example in set(more.examples) - set(fewer.examples)} <= {"train"}
    trained_on = [sum(e.split == "train" for hand in hands for e in hand.examples) for hands in (plain, overlapping)]
    assert 4.8 < trained_on[1] / trained_on[0] <= 5

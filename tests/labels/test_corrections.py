import pytest

from fedcore.analyses.label_errors.review import Doubt, Review
from fedcore.core.errors import DataError, InputError
from fedcore.data.scanning import scan
from tests.pictures import write_classes


@pytest.fixture
def pets(tmp_path):
    write_classes(tmp_path / "pets", {"cat": 20, "dog": 20}, size=8)
    (tmp_path / "pets.yaml").write_text("path: pets\ncorrections: decided.csv\n")
    return scan(tmp_path / "pets")


def corrected(tmp_path, content, encoding="utf-8", **options):
    (tmp_path / "decided.csv").write_bytes(content.encode(encoding))
    return scan(tmp_path / "pets.yaml", **options)


def training(manifest, label):
    return [one for one in manifest.examples if (one.label, one.split) == (label, "train")]


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_decisions_change_their_examples_and_no_others(tmp_path, pets, separator, encoding):
    wrong, unusable, right, undecided = training(pets, "cat")[:4]
    decisions = {wrong: " Dog", unusable: "Leave out", right: "cat", undecided: ""}
    rows = [["File", "SHA256", "Decision"], *([one.file, one.digest, text] for one, text in decisions.items())]
    found = corrected(tmp_path, "\r\n".join(map(separator.join, rows)), encoding)
    assert found.examples == [
        one._replace(label="dog") if one == wrong else one for one in pets.examples if one != unusable
    ]
    assert (found.reviewed, found.warnings) == (sorted([wrong.digest, right.digest]), pets.warnings)
    assert found.skipped == [(unusable.file, "a review has left it out")]


def test_a_decision_outlasts_the_renaming_of_its_file_and_the_last_one_holds(tmp_path, pets):
    one = training(pets, "cat")[0]
    (tmp_path / "pets" / one.file).rename(tmp_path / "pets/cat/other.png")
    found = corrected(tmp_path, f"sha256,decision\n{one.digest},leave out\n{one.digest},dog")
    assert [own.label for own in found.examples if own.file == "cat/other.png"] == ["dog"]


def test_a_suggested_class_need_not_be_one_that_the_site_had(tmp_path, pets):
    table = f"sha256,suggested,decision\n{training(pets, 'cat')[0].digest},'-1,-1"
    assert corrected(tmp_path, table).classes() == {"cat", "dog", "-1"}
    assert len(corrected(tmp_path, table, classes=["cat", "dog"]).examples) == 39


def test_leaving_out_test_examples_is_said_to_flatter(tmp_path, pets):
    tested = next(one for one in pets.examples if one.split == "test")
    assert "flattered" in corrected(tmp_path, f"sha256,decision\n{tested.digest},leave out").warnings[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sha256,decision\n{digest},dgo", 'line 2: "dgo" is neither a class of the data nor "leave out"'),
        ("sha256,decision\n1.2E+63,dog", "line 2: its sha256 is not the one that the review gave"),
        ("file,label\na.png,dog", "need the columns sha256 and decision"),
    ],
)
def test_a_table_that_cannot_be_applied_is_refused(tmp_path, pets, table, message):
    with pytest.raises(DataError, match=message):
        corrected(tmp_path, table.format(digest=pets.examples[0].digest))


def test_a_reviews_table_is_text_and_is_not_written_over_decisions(tmp_path):
    doubt = Doubt(file="=1+1.png", label="a", suggested="b", score=0.5, split="train", digest="f" * 64, picture=None)
    review = Review(classes=["a", "b"], examples=9, doubts=[doubt])
    for _ in range(2):
        review.write_table(table := tmp_path / "review.csv")
    assert "'=1+1.png" in table.read_text()
    table.write_text(table.read_text().replace('""', "b"))
    with pytest.raises(InputError, match="holds decisions"):
        review.write_table(table)

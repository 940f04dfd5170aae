import pytest

from fedcore.local.launch import _read_data
from fedcore.local.progress import ProgressLine
from fedcore.local.sources import Sources
from tests.harness import experiment_of
from tests.pictures import write_classes


@pytest.mark.parametrize(("data", "place"), [("labels.csv", "labels.csv, line 2 "), ("photos", "photos/cat/0-0.png: ")])
def test_a_skipped_example_is_placed_in_the_data_and_not_in_its_dataset_file(tmp_path, capsys, data, place):
    files = sorted(write_classes(tmp_path / "photos", {"cat": 12, "dog": 12}).rglob("*.png"))
    files[0].write_bytes(b"no image")
    rows = [f"{file.relative_to(tmp_path)},{file.parent.name}" for file in files]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    (tmp_path / "dataset.yaml").write_text(f"path: {data}")
    _read_data(Sources({"oslo": tmp_path / "dataset.yaml"}), experiment_of().spec, ProgressLine())
    assert f"\nSkipping {tmp_path}/{place}" in capsys.readouterr().err

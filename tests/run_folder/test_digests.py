"""A damaged file, or another run's, is named and never used."""

import json
import shutil

import pytest

from fedcore import api
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.core.errors import DamagedFileError
from fedcore.local.uploads import sources_of
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.runs.folder import read_dictionary, read_experiment, read_model, rebuild_report, rename
from tests.commands import fedcore, summary_of

USES = {
    "model.safetensors": lambda run, photo: api.Run(run).predict(photo),
    "summary.json": lambda run, photo: api.Run(run),
    "experiment.yaml": lambda run, photo: read_experiment(run),
    "dictionary.safetensors": lambda run, photo: api.Run(run).explain(photo),
    "private/personal.safetensors": lambda run, photo: read_model(run, "a"),
    "private/provenance/whole-run.safetensors": lambda run, photo: api.trace(run, photo),
    "private/provenance/round-2.safetensors": lambda run, photo: api.trace(run, photo, round=2),
    "private/digests.json": lambda run, photo: api.trace(run, photo),
    "private/sources.json": lambda run, photo: sources_of(run),
    "private/galleries/0-0.jpg": lambda run, photo: rebuild_report(run),
    "private/fingerprints.json": lambda run, photo: rebuild_report(run, with_pictures=True),
}


def damage(path):
    """Changes one digit of a text, or one bit of a tensor or picture, so that the file can still be parsed."""
    content = bytearray(path.read_bytes())
    is_text = path.suffix in (".json", ".yaml")
    content[max(content.rfind(digit, 0, len(content) // 2) for digit in b"12345678") if is_text else -200] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", USES)
def test_one_changed_bit_is_noticed_and_its_file_named(run, photo, file):
    damage(run / file)
    with pytest.raises(api.InputError, match=f"{file} is damaged"):
        USES[file](run, photo)


def test_sound_files_of_another_run_are_refused(run, photo):
    model, dictionary = read_model(run), read_dictionary(run)
    updates = Contributions.load(path := run / "private/provenance/whole-run.safetensors", model.weights)
    updates.model_copy(update={"by_site": updates.by_site[::-1].copy()}).save(path)
    with pytest.raises(DamagedFileError, match=r"whole-run\.safetensors is damaged: it belongs to another run"):
        api.trace(run, photo)
    dictionary.model_copy(update={"cavs": -dictionary.cavs}).save(run / "dictionary.safetensors")
    assert "dictionary.safetensors is damaged" in fedcore("concepts", "diff", run, run, status=2).stderr
    model.with_weights(model.weights | {"head.3.bias": model.weights["head.3.bias"] + 1}).save(
        run / "model.safetensors"
    )
    assert "model.safetensors is damaged" in fedcore("predict", run, photo, status=2).stderr


@pytest.mark.parametrize(("file", "kind"), [("model.safetensors", Classifier), ("dictionary.safetensors", Dictionary)])
def test_a_file_that_is_used_outside_its_folder_is_checked_too(made, tmp_path, file, kind):
    kind.load(path := shutil.copy(made.finished / file, tmp_path / "theirs.safetensors"))
    damage(path)
    with pytest.raises(api.InputError, match=r"theirs\.safetensors is damaged"):
        kind.load(path)


def test_a_summary_may_be_laid_out_anew_but_not_lose_a_field(run):
    summary = summary_of(run)
    (run / "summary.json").write_text(json.dumps(summary, sort_keys=True))
    assert api.Run(run).summary == summary
    for absent in ({"test"}, {"sha256", "test"}, {"sha256", "digests", "concepts"}, summary.keys() - {"format"}):
        (run / "summary.json").write_text(json.dumps({key: summary[key] for key in summary.keys() - absent}))
        with pytest.raises(DamagedFileError, match=r"summary\.json is damaged"):
            api.Run(run)


def test_a_renaming_that_is_cut_short_damages_nothing_and_the_next_report_completes_it(run, monkeypatch):
    def crash(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fedcore.runs.folder.rebuild_report", crash)
    with pytest.raises(KeyboardInterrupt):
        rename(run, "cat/1", "whiskers")
    assert read_dictionary(run).name_of("cat/1") == "whiskers" != api.Run(run).summary["concepts"][0]["name"]
    assert "whiskers" in rebuild_report(run).read_text()
    assert api.Run(run).summary["concepts"][0]["name"] == "whiskers"


def test_the_same_command_restores_what_it_has_another_copy_of_and_names_the_rest(made, run):
    restorable = ["experiment.yaml", "report.html", "run.json", "tables/rounds.csv", "private/sources.json"]
    for file in restorable:
        (run / file).write_bytes(b"")
    assert "Restored" in fedcore(*made.command, run).stderr
    assert [file for file in restorable if (run / file).read_bytes() != (made.finished / file).read_bytes()] == []
    damage(run / "private/provenance/round-2.safetensors")
    assert "round-2.safetensors is damaged" in fedcore(*made.command, run, status=2).stderr

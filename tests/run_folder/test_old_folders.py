"""Folders of fedcore 0.1.0 list no digests, and are checked against their summaries as far as those allow."""

import json
import shutil

import pytest

from fedcore import api
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.cli.run import print_outcome
from fedcore.core.errors import DamagedFileError
from fedcore.models.contributions import Contributions
from fedcore.runs.dossier import write_dossier
from fedcore.runs.folder import read_dictionary, read_model, read_summary, rebuild_report
from fedcore.runs.tracers import read_contributions
from tests.commands import summary_of
from tests.release.stored import fedcore_in, unpack


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored")) / "runs"


@pytest.fixture
def old(runs, tmp_path):
    return shutil.copytree(runs / "explained", tmp_path / "old")


@pytest.mark.parametrize("name", ["explained", "secure", "undone", "finished", "finished-secure"])
def test_no_sound_file_is_refused(runs, name):
    model, summary = read_model(run := runs / name), read_summary(run)
    for number in (None, *summary["provenance"]["rounds"]):
        assert read_contributions(run, model, number).layout.size
    assert not summary["dictionary"] or read_dictionary(run).ids


def test_zeroed_weights_are_named(old):
    (old / "model.safetensors").write_bytes((old / "model.safetensors").read_bytes()[:-256] + bytes(256))
    with pytest.raises(DamagedFileError, match=r"model\.safetensors is damaged"):
        read_model(old)


def test_another_runs_updates_and_dictionary_are_named(runs, old):
    model, best = read_model(old), read_summary(old)["train"]["bestRound"]
    shutil.copy(runs / "undone/provenance/whole-run.safetensors", old / "provenance")
    with pytest.raises(DamagedFileError, match=r"whole-run\.safetensors is damaged"):
        read_contributions(old, model)
    updates = Contributions.load(path := old / f"provenance/round-{best}.safetensors", model.weights)
    updates.model_copy(update={"weights": 2 * updates.weights}).save(path)
    with pytest.raises(DamagedFileError, match=rf"round-{best}\.safetensors is damaged"):
        read_contributions(old, model, best)
    own = Dictionary.load(old)
    own.model_copy(update={"scores": dict.fromkeys(own.ids, 0.123)}).save(old / "dictionary.safetensors")
    with pytest.raises(DamagedFileError, match=r"dictionary\.safetensors is damaged"):
        read_dictionary(old)


def without_each_field(node):
    """Copies of `node` that each lack one field. Of a list or of a mapping by name, only the first item is varied."""
    if isinstance(node, list) and node:
        yield from ([smaller, *node[1:]] for smaller in without_each_field(node[0]))
    for key in node if isinstance(node, dict) else ():
        yield {other: value for other, value in node.items() if other != key}
        if key not in ("bySite", "tcavByLayer", "tcavByRound", "classes"):
            yield from (node | {key: smaller} for smaller in without_each_field(node[key]))


@pytest.mark.parametrize("name", ["explained", "noised", "undone"])
def test_a_summary_that_lacks_any_one_field_works_or_is_called_damaged(runs, tmp_path, name):
    old, refusals = shutil.copytree(runs / name, tmp_path / "old"), []
    for summary in without_each_field(summary_of(old)):
        (old / "summary.json").write_text(json.dumps(summary))
        try:
            assert api.Run(old).findings
            print_outcome(old)
        except DamagedFileError as error:
            refusals.append(str(error))
    assert any("summary.json is damaged: its field test.accuracy is missing" in one for one in refusals)


def test_the_command_prints_the_reports_sentence_on_accuracy(runs, capsys):
    run = api.Run(runs / "explained")
    print_outcome(run.folder)
    test, printed = run.summary["test"], capsys.readouterr().out
    (sentence,) = (one for one in run.findings if f"gets {test['accuracy']:.1%} of {test['images']} test" in one)
    assert printed.startswith(f"{sentence}\n")
    assert f"Test macro-F1 {test['macroF1']:.3f}" in printed


def test_the_dossier_counts_no_held_out_site_among_the_training_images(runs, tmp_path):
    """oslo has 20, 22 and 21 training images by class, and tartu has 23, 22 and 21. riga was held out."""
    page = write_dossier(shutil.copytree(runs / "noised", tmp_path / "old")).read_text()
    assert "There were 129 training" in page
    assert "Training images by class: apple 43, leaf 44, sky 42." in page


def test_a_report_that_is_the_last_copy_of_its_pictures_is_kept(old):
    before = (old / "report.html").read_bytes()
    shutil.rmtree(old / "galleries")
    assert b"image/jpeg" not in rebuild_report(old).read_bytes()
    assert (old / "private/report-0.1.0.html").read_bytes() == before


def test_with_pictures_it_has_as_many_as_it_had(old):
    before = (old / "report.html").read_text()
    page = fedcore_in(old, "report . --with-pictures").strip()
    assert (old / page).read_text().count("data:image/jpeg") == before.count("data:image/jpeg") > 0
    assert (old / "report.html").read_text() == before

"""Concepts whose answers are known, through whole runs and the commands that use them."""

import json
import shutil
from collections import defaultdict

import pytest

from fedcore.analyses.concepts.changes import changes
from fedcore.analyses.concepts.dictionary import FILE
from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.tcav.tasks import Probed
from fedcore.bus.codec import encode
from fedcore.core.errors import InputError
from fedcore.core.files import cache_folder
from fedcore.data.dataset import Dataset
from fedcore.models.classifier import Upload
from fedcore.protocol.site import State
from fedcore.runs.folder import write_run_folder
from fedcore.runs.human_study import questions_of
from fedcore.site.egress import Egress
from tests.commands import fedcore, summary_of, write_experiment
from tests.concepts.tiles import PLUGINS, colours_of, into_splits, write_tiles

CAT, DOG = ["red", "yellow", "magenta", "white", "black", "blue"], ["green", "cyan", "blue", "black"]
TRAINED = {"model": {"name": "small_cnn"}, "train": {"rounds": 2, "localEpochs": 4, "batchSize": 8}}
AS_IT_IS = {"model": {"name": "small_cnn", "weights": "ours.safetensors"}}
AUTO = {"perClass": "auto", "curated": 12}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two sites, of which only b has white. That one has few dogs."""
    root = tmp_path_factory.mktemp("tiles")
    write_tiles(root / "a", {"cat": [colour for colour in CAT if colour != "white"], "dog": DOG}, 30, seed=1)
    write_tiles(root / "b", {"cat": CAT}, 30, seed=2)
    write_tiles(root / "b", {"dog": DOG}, 8, seed=3)
    write_tiles(root / "a/_concepts", {"warm": ["red", "yellow"]}, 10, seed=4)
    return {site: into_splits(root / site) for site in "ab"}


@pytest.fixture(scope="module")
def first(run, sites):
    shutil.rmtree(cache_folder() / "galleries", ignore_errors=True)  # other tests have sites of the same names
    more = {"followEvery": 1, "moreLayers": ["block1"], "own": [{"name": "warm"}]}
    return run(sites, AUTO | more, private=["a"], **TRAINED)


@pytest.fixture
def folder(first, tmp_path):
    write_run_folder(first, tmp_path / "first")
    return tmp_path / "first"


@pytest.fixture(scope="module")
def again(run, first):
    """Explains the first run's model."""
    upload = Upload(weights=first.model.weights, card=first.model.card)

    def findings(sites, dictionary=None, **concepts):
        earlier = {"dictionary": "earlier"} if dictionary else {}
        given = upload.model_copy(update={"dictionary": dictionary})
        return run(sites, {"testImagesPerClass": 0, **concepts, **earlier}, given, **AS_IT_IS).findings

    return findings


def id_of(findings, label, colour):
    (found,) = (id for id, own in colours_of(findings.dictionary).items() if own == colour and id.startswith(label))
    return found


def test_auto_finds_each_classs_own_number_of_colours_and_they_are_complete(first):
    found = sorted((concept.partition("/")[0], own) for concept, own in colours_of(first.findings.dictionary).items())
    assert found == sorted([("cat", colour) for colour in CAT] + [("dog", colour) for colour in DOG])
    complete = first.findings.completeness
    assert complete.by_concepts == complete.images > complete.by_chance


def test_a_concept_that_one_site_alone_has_is_flagged_and_warned_of(first):
    white = id_of(first.findings, "cat", "white")
    assert {concept.id: concept.flags for concept in first.findings.concepts if concept.flags} == {white: ["one site"]}
    assert [warning for warning in first.findings.warnings if f"Only b has {white}." in warning]


def test_a_users_concept_is_scored_for_each_class_at_each_layer_and_in_each_round(first):
    *_, for_cats, for_dogs = first.findings.concepts
    assert (for_cats.id, for_dogs.id, for_cats.support) == ("cat/warm", "dog/warm", {"a": 10, "b": 0})
    assert for_cats.tcav.z > 0 > for_dogs.tcav.z
    assert for_cats.by_layer["block1"].sensitivity != for_cats.tcav.sensitivity
    by_round = dict(for_cats.by_round)
    assert by_round.pop(first.training.best_round).sensitivity == pytest.approx(for_cats.tcav.sensitivity)
    assert [one.sensitivity != pytest.approx(for_cats.tcav.sensitivity) for one in by_round.values()] == [True]


def test_a_site_that_lets_no_thumbnail_leave_keeps_a_page_of_its_own(first):
    assert {site for concept in first.findings.concepts for site, _ in concept.gallery} == {"b"}
    (page,) = cache_folder().glob("galleries/a/*.html")
    assert page.read_text().count("<h2>") == len(CAT) + len(DOG) - 1
    assert not list(cache_folder().glob("galleries/b/*"))


def test_exact_cavs_equal_those_of_one_site_with_all_the_data_and_averaged_ones_do_not(first, again, sites, tmp_path):
    for data in sites.values():
        shutil.copytree(data, tmp_path / "all", dirs_exist_ok=True)
    pooled = again({"all": tmp_path / "all"}, **AUTO).dictionary
    exact, averaged = (changes(pooled, f.dictionary) for f in (first.findings, again(sites, **AUTO, cav="averaged")))
    assert min(change.cosine for change in (*exact, *averaged)) > 1 - 1e-9
    assert min(change.cav_cosine for change in exact) > 0.9999
    assert all(abs(change.scores[0] - change.scores[1]) <= 0.02 for change in exact)
    assert 0.5 < min(change.cav_cosine for change in averaged) < 0.999


def test_the_next_dictionary_keeps_ids_and_names_and_reports_what_came_and_went(first, again, folder, sites, tmp_path):
    red, white = (id_of(first.findings, "cat", colour) for colour in ("red", "white"))
    fedcore("concepts", "rename", folder, red, "<b>ruby</b>")
    assert "&lt;b&gt;ruby" in (folder / "report.html").read_text()
    newer = write_tiles(tmp_path / "b", {"cat": ["red", "black"], "dog": [*DOG, "magenta"]}, 30, seed=5)
    second = again({"a": sites["a"], "b": newer}, (folder / FILE).read_bytes(), perClass=4)
    kept = {concept: colour for concept, colour in colours_of(first.findings.dictionary).items() if concept != white}
    assert colours_of(second.dictionary) == kept | {"dog/5": "magenta"}
    assert (second.dictionary.version, second.dictionary.name_of(red)) == (2, "<b>ruby</b>")

    second.dictionary.save(file := tmp_path / "second.safetensors")
    listed = json.loads(fedcore("concepts", "diff", folder, file, "--json").stdout)
    told = [(row["status"], row["after"] or row["before"]) for row in listed if row["status"] != "same"]
    assert told == [("new", "dog/5"), ("retired", white)]
    third = again(sites, file.read_bytes(), perClass=4)
    assert id_of(third, "cat", "white") == "cat/7"  # a retired id is never given again


def test_the_command_starts_from_a_dictionary_and_unchanged_data_changes_nothing(folder, sites, tmp_path):
    concepts = PLUGINS | {"dictionary": "first", "perClass": 2, "testImagesPerClass": 0}
    write_experiment(tmp_path, model={"name": "small_cnn", "weights": "first/model.safetensors"}, concepts=concepts)
    command = ["run", "experiment.yaml", *(f"--site={site}={data}" for site, data in sites.items()), "--out", "next"]
    assert "Version 2 of the dictionary, with every concept as it was." in fedcore(*command, cwd=tmp_path).stdout
    (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-9])
    assert "is damaged" in fedcore(*command, cwd=tmp_path, status=2).stderr


def test_a_class_that_the_dictionary_lacks_is_clustered_afresh(first, again, sites, tmp_path):
    whole = first.findings.dictionary
    rows = whole.of_class("dog")
    centres = Centres(centroids=whole.centres.centroids[rows], classes=whole.centres.classes[rows])
    dogs = whole.model_copy(update={"centres": centres, "cavs": whole.cavs[rows], "ids": [whole.ids[n] for n in rows]})
    dogs.save(tmp_path / FILE)
    found = again(sites, (tmp_path / FILE).read_bytes(), perClass=3)
    assert [(one.status, one.after) for one in found.changes] == [
        *(("new", f"cat/{number}") for number in (1, 2, 3)),
        *(("same", concept) for concept in dogs.ids),
    ]


def test_a_site_that_loses_its_activations_is_probed_again_and_nothing_changes(again, sites, monkeypatch):
    expected, wipes = again(sites, perClass=2, restarts=1, cav="averaged"), []

    def recall(state, kind, recall=State.recall):
        if kind is Probed and not wipes:
            wipes.append(kind)
            shutil.rmtree(state._folder)
        return recall(state, kind)

    monkeypatch.setattr(State, "recall", recall)
    assert encode(again(sites, perClass=2, restarts=1, cav="averaged")).digest == encode(expected).digest
    assert wipes == [Probed]


def test_with_noise_no_training_image_is_read_for_a_sum_without_it(run, sites, monkeypatch):
    splits, doing = defaultdict(set), {}

    def answer(egress, assignment, task, site, answer=Egress.answer):
        doing[id(site.data.manifest)] = task.work
        return answer(egress, assignment, task, site)

    def image(data, example, image=Dataset.image):
        splits[doing.get(id(data.manifest))].add(example.split)
        return image(data, example)

    monkeypatch.setattr(Egress, "answer", answer)
    monkeypatch.setattr(Dataset, "image", image)
    privacy = {"noiseMultiplier": 1, "clusterNoiseMultiplier": 0.01}
    spec = {"model": {"name": "small_cnn"}, "train": {"rounds": 1, "localEpochs": 1}, "privacy": privacy}
    found = run(sites, {"perClass": 2, "cav": "averaged", "testImagesPerClass": 0}, **spec).findings
    assert (splits["train"], splits["concepts"]) == ({"train"}, {"val", "test"})
    assert any(concept.effect is not None and concept.tcav.score is not None for concept in found.concepts)


def test_a_plugin_filters(again, sites):
    assert set(colours_of(again(sites, perClass=4, filter="plugin:reddish").dictionary).values()) == set(CAT[:4])


@pytest.mark.parametrize(
    ("concepts", "complaint"),
    [
        ({"own": [{"name": "cold"}]}, "No site has images in _concepts/cold/"),
        ({"own": [{"name": "warm", "classes": ["cats"]}]}, 'Did you mean "cat"'),
        ({"segmenter": "plugin:tile"}, 'Did you mean "tiles"'),
        ({"models": {"embedder": "plugin:broken"}}, "It must take a list of images"),
        ({"embedSize": 28, "dictionary": True}, "differ in embedSize"),
    ],
)
def test_what_would_stop_discovery_is_named(again, sites, folder, concepts, complaint):
    with pytest.raises(InputError, match=complaint):
        again(sites, **concepts | ({"dictionary": (folder / FILE).read_bytes()} if "dictionary" in concepts else {}))


def test_explain_finds_another_classs_concept_in_an_image(first, folder, tmp_path):
    image = write_tiles(tmp_path, {"new": ["cyan"]}, 1, seed=9) / "new/9-0.png"
    (row,) = json.loads(fedcore("explain", folder, image, "--json", "--class", "cat", cwd=tmp_path).stdout)
    assert [(one["id"], one["area"]) for one in row["concepts"]] == [(id_of(first.findings, "dog", "cyan"), 1)]


def test_the_sheet_hides_its_answers_and_a_filled_form_is_marked(folder, tmp_path):
    fedcore("concepts", "sheet", folder, cwd=tmp_path)
    page, form, questions = tmp_path / "sheet.html", tmp_path / "sheet.csv", questions_of(summary_of(folder))
    assert (page.read_text().count("<img"), "cat/" in page.read_text()) == (8 * len(CAT), False)
    assert "No question has been answered" in fedcore("concepts", "score", folder, form, status=2).stderr
    owners = [[{p["file"].partition("-")[0] for p in row} for row in one.rows.values()] for one in questions]
    answers = ["ab"[(len(a) > len(b)) != (number == 0)] for number, (a, b) in enumerate(owners)]  # the first is wrong
    form.write_text("question;answer\r\n" + "".join(f"{n};{answer}\r\n" for n, answer in enumerate(answers, 1)))
    marks = json.loads(fedcore("concepts", "score", folder, form, "--json").stdout)
    assert (marks["right"], marks["answers"], marks["p"]) == (5, 6, pytest.approx(7 / 64))
    assert "may hold someone's answers" in fedcore("concepts", "sheet", folder, cwd=tmp_path, status=2).stderr


def test_each_colour_is_found_again_in_half_of_the_images(first):
    assert min(concept.stability for concept in first.findings.concepts if concept.source == "found") > 0.6

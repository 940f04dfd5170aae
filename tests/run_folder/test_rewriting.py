"""Results that are written again, as a second pull does, and the copy of a run that a site keeps."""

import asyncio
import shutil
import stat
from dataclasses import replace

import pytest

from fedcore.analyses.site_results import KeepResults, Scores, results_folder
from fedcore.core.errors import DamagedFileError
from fedcore.pipeline.conduct import conduct
from fedcore.runs.folder import read_model, read_site_copy, repair, write_run_folder
from fedcore.site.results import SiteResults
from tests.harness import experiment_of, federation
from tests.sites import model_of, site_with, write_splits

SPEC = {"model": {"name": "small_cnn"}, "train": {"rounds": 1}, "monitor": {"probeImages": 2}}
FEW = {split: {"cat": 3, "dog": 3} for split in ("train", "val", "test")}


@pytest.fixture(scope="module")
def results(nats_server, tmp_path_factory):
    async def run(here):
        experiment = experiment_of(**SPEC, provenance={"sampleSize": 1}).for_sites(2)
        data = {site: write_splits(here / site, seed, **FEW) for seed, site in enumerate("ab")}
        async with federation(nats_server, here, data) as bed:
            return await conduct(bed.coordinator(experiment.spec), experiment)

    return asyncio.run(run(tmp_path_factory.mktemp("results")))


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_writing_again_mends_every_file_and_closes_private(results, tmp_path):
    write_run_folder(results, tmp_path)
    whole = files_in(tmp_path)
    for file, content in whole.items():
        (tmp_path / file).write_bytes(bytes(len(content) // 2))
    (tmp_path / "private").chmod(0o755)
    write_run_folder(results, tmp_path)
    assert files_in(tmp_path) == whole
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o700


def test_writing_into_a_folder_of_the_old_layout_leaves_nothing_private_outside(results, tmp_path):
    for file in ("heatmaps/99-0.jpg", "provenance/round-9.safetensors", "personal.safetensors"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(b"a patient's")
    write_run_folder(results, tmp_path)
    assert [file.parts[0] for file, content in files_in(tmp_path).items() if content == b"a patient's"] == [
        "private"
    ] * 3


def test_a_damaged_model_is_restored_from_the_last_rounds_when_that_was_the_best(results, tmp_path):
    write_run_folder(results, tmp_path)
    (model := tmp_path / "model.safetensors").write_bytes(b"")
    assert repair(tmp_path, []) == [model]
    assert read_model(tmp_path).card == results.model.card


def test_a_sites_own_copy_is_private_and_checked(tmp_path):
    site = replace(site_with(tmp_path, **FEW), records=tmp_path / "state", run="abc")
    experiment, model = experiment_of(**SPEC).as_json(), model_of()
    nothing = {"concepts": None, "start": None, "keepers": None}
    KeepResults(experiment=experiment, model=model, scores=Scores(concepts=[]), **nothing).run(site)
    kept = SiteResults(folder := results_folder(site.records, "abc"), read_site_copy(folder))
    assert (read_model(folder).card, kept.picture(1)[:2]) == (model.card, b"\xff\xd8")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    shutil.copy(folder / "pictures/2.jpg", folder / "pictures/1.jpg")
    model_of(classes=("fox", "owl")).save(folder / "model.safetensors")
    for use, file in [(lambda: kept.picture(1), "1.jpg"), (lambda: read_model(folder), "model.safetensors")]:
        with pytest.raises(DamagedFileError, match=f"{file} is damaged"):
            use()
    (folder / "home.json").write_text((folder / "home.json").read_text().replace('"cat"', '"dog"', 1))
    with pytest.raises(DamagedFileError, match=r"home\.json is damaged"):
        read_site_copy(folder)

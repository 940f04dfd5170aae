"""Writes, reads and repairs a run folder. Nothing in it depends on its location, so it can be moved."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedcore.analyses.attribution.section import heatmap_files
from fedcore.analyses.concepts.dictionary import FILE as DICTIONARY
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.section import picture_file, with_names_from
from fedcore.analyses.drift.reference import FILE as DRIFT_REFERENCE
from fedcore.analyses.shortcuts.summary import picture_files, save_regions
from fedcore.analyses.site_results import SITE_COPY, SiteCopy
from fedcore.analyses.training.resumption import Stored
from fedcore.bus.codec import pack
from fedcore.bus.events import RoundClosed
from fedcore.core.errors import DamagedFileError, InputError, suggestion
from fedcore.core.files import DIGEST, file_digest, json_with_digest, make_folder, read_checked_json, sync, write_whole
from fedcore.core.values import Json
from fedcore.models.classifier import Classifier, save_personal, with_personal
from fedcore.pipeline.results import Results
from fedcore.runs import layout, migrations
from fedcore.runs.integrity import (
    OF_ANOTHER_RUN,
    Digests,
    dictionary_digest,
    digests_of,
    missing,
    write_private_digests,
)
from fedcore.runs.layout import EVENTS, EXPERIMENT, MODEL, SUMMARY, SUMMARY_SO_FAR
from fedcore.runs.recording import is_recording, recorded_file
from fedcore.runs.report import findings_of, write_page_and_tables, write_report
from fedcore.runs.summary import FORMAT, Local, fingerprints_of, summarise
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml, load_experiment

MAX_NAME_LENGTH = 200


def write_run_folder(results: Results, folder: Path, local: Local | None = None) -> None:
    """Writes a finished run. summary.json comes last, because it marks the run as finished."""
    summary = _write_files(results, summarise(results, local), folder)
    write_report(summary, folder, experiment_yaml(results.experiment), keep_events=True)
    write_summary(summary, folder)
    (folder / SUMMARY_SO_FAR).unlink(missing_ok=True)


def write_results_so_far(results: Results, progress: Json, folder: Path, local: Local | None = None) -> None:
    """Writes an unfinished run's model, metrics and report. The caller must hold the folder's lock."""
    summary = _write_files(results, summarise(results, local, progress), folder)
    write_page_and_tables(summary, folder, experiment_yaml(results.experiment))
    write_whole(folder / SUMMARY_SO_FAR, json_with_digest(summary))


def write_report_so_far(results: Results, progress: Json, folder: Path, local: Local | None) -> None:
    """Writes only the page and the tables, which is safe while another process writes the run's other files."""
    summary: Json = summarise(results, local, progress) | {"digests": {}}
    write_page_and_tables(summary, folder, experiment_yaml(results.experiment))


def write_summary(summary: Json, folder: Path) -> None:
    write_whole(folder / SUMMARY, json_with_digest(summary))


def plot_round(closed: RoundClosed, folder: Path) -> None:
    """Appends a round's scalars to the TensorBoard events of a run in progress."""
    from fedcore.runs.tensorboard import add_events

    add_events([(closed.round, *scalar) for scalar in closed.scalars.items()], closed.round, folder / EVENTS)


def rebuild_report(folder: Path, with_pictures: bool = False) -> Path:
    """Writes the report again and returns its path. With pictures, it is a second page under `private/`."""
    from jinja2 import UndefinedError

    summary, experiment = read_summary(folder, so_far=True), None
    if (path := folder / EXPERIMENT).is_file() and not path.is_symlink():  # the folder may come from someone else
        experiment = Digests(folder, summary).check(path).read_text("utf-8", errors="replace")
    has_names = summary["dictionary"] and (folder / DICTIONARY).exists()
    if has_names and (renamed := with_names_from(read_dictionary(folder), summary)) != summary:
        write_summary(summary := _with_findings(renamed), folder)  # renaming a concept writes the dictionary first
    try:
        return write_report(summary, folder, experiment, with_pictures=with_pictures)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UndefinedError) as error:
        raise DamagedFileError(folder / SUMMARY, f"a field is missing or wrong ({error!r})") from None


def read_summary(folder: Path, so_far: bool = False) -> Json:
    """The validated summary. With `so_far`, an unfinished run that has a model is accepted too."""
    if not (path := folder / SUMMARY).is_file() and not (so_far and (path := folder / SUMMARY_SO_FAR).is_file()):
        raise _why_no_summary(folder)
    summary = read_checked_json(path)
    if not isinstance(version := summary.get("format"), int):
        raise DamagedFileError(path, "it has no format")
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this fedcore reads format {FORMAT}. Upgrade fedcore.")
    if layout.has_old_layout(summary) or DIGEST not in summary:
        migrations.check_summary(summary, path)
    return summary


def is_site_copy(folder: Path) -> bool:
    """Whether the folder is the copy of a run that a site keeps, which has home.json in place of a summary."""
    return (folder / SITE_COPY).exists()


def read_site_copy(folder: Path) -> SiteCopy:
    """The home.json of a site's copy of a run."""
    stored = read_checked_json(folder / SITE_COPY)
    try:
        return SiteCopy.model_validate({key: value for key, value in stored.items() if key != DIGEST})
    except ValidationError:
        raise InputError(f"{folder / SITE_COPY} is damaged, or from a newer fedcore. Upgrade fedcore.") from None


def checked_at_site(folder: Path, home: SiteCopy, path: Path) -> Path:
    """Returns `path` if it is the file that the site received. A copy that fedcore 0.1.0 kept has no digests."""
    if not path.is_file():
        raise missing(folder, path)
    if home.digests and file_digest(path) != home.digests.get(path.relative_to(folder).as_posix()):
        raise DamagedFileError(path, OF_ANOTHER_RUN)
    return path


def read_experiment(folder: Path) -> Experiment:
    if is_recording(folder):
        return load_experiment(recorded_file(folder, EXPERIMENT))
    if is_site_copy(folder):
        return load_experiment(checked_at_site(folder, read_site_copy(folder), folder / EXPERIMENT))
    return load_experiment(Digests(folder, read_summary(folder, so_far=True)).check(folder / EXPERIMENT))


def read_model(folder: Path, site: str | None = None) -> Classifier:
    """The best round's model, with the personalised layers of `site` if one is named."""
    if is_recording(folder):
        if site is not None:
            raise InputError("A recording has only the shared model. Leave out --site.")
        return Classifier.load(recorded_file(folder, MODEL))
    if is_site_copy(folder):
        model = Classifier.load(checked_at_site(folder, read_site_copy(folder), folder / MODEL))
        if site is not None:
            raise InputError("A site's own copy of a run has only the shared model. Leave out --site.")
        return model
    digests = Digests(folder, summary := read_summary(folder, so_far=True))
    model = Classifier.load(digests.check(folder / MODEL))
    if layout.has_old_layout(summary):
        migrations.check_model(model, summary, folder / MODEL)
    if site is None:
        return model
    if not ((train := read_experiment(folder).spec.train) and train.personalize != "none"):
        raise InputError("This run has one model for all sites, as it had no train.personalize. Leave out --site.")
    if not summary["train"]["bestRound"]:
        raise InputError("This run kept its starting model, so no site has layers of its own. Leave out --site.")
    return with_personal(model, digests.check(layout.private_part(folder, summary) / layout.PERSONAL), site)


def read_dictionary(path: Path) -> Dictionary:
    """Loads a concept dictionary from a file or a run folder. In a run folder, it must be that run's own."""
    found = Dictionary.load(file if (file := path / DICTIONARY).is_file() else path)
    folder = path.parent if path.name == DICTIONARY else path
    if is_site_copy(folder):
        checked_at_site(folder, read_site_copy(folder), folder / DICTIONARY)
    elif (folder / SUMMARY).exists():
        if layout.has_old_layout(summary := read_summary(folder)):
            migrations.check_dictionary(found, summary, folder / DICTIONARY)
        else:
            Digests(folder, summary).check_dictionary(found)
    return found


def rename(folder: Path, concept: str, name: str) -> str | None:
    """Gives a concept a user's name, and returns the name now in use. An empty `name` restores the vocabulary's."""
    dictionary, name = read_dictionary(folder), name.strip()
    if concept not in dictionary.ids:
        raise InputError(f'The run in {folder} found no concept "{concept}". {suggestion(concept, dictionary.ids)}')
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"A name is one line of up to {MAX_NAME_LENGTH} characters. Give another.")
    renamed = {other: given for other, given in (dictionary.renamed | {concept: name}).items() if given}
    (dictionary := dictionary.model_copy(update={"renamed": renamed})).save(folder / DICTIONARY)
    rebuild_report(folder)  # which takes the names from the dictionary, also after a crash here
    return dictionary.name_of(concept)


def repair(folder: Path, spare_contents: list[bytes]) -> list[Path]:
    """Checks a finished run's files, restores the damaged ones of which there is a copy, and returns those.

    A file is restored from whichever of `spare_contents` has its digest, and a model also from the other model file.
    One that cannot be restored raises DamagedFileError. A missing file is taken to have been deleted on purpose,
    unless it is the model, the Experiment or sources.json.
    """
    from fedcore.runs.tensorboard import is_whole, replace_events, scalars_of

    summary, restored = read_summary(folder), []
    if layout.has_old_layout(summary):
        read_model(folder)
        return []
    digests, models = Digests(folder, summary), [folder / MODEL, folder / layout.FINAL]
    for path in digests.files():
        if not path.exists() and path.name not in (MODEL, EXPERIMENT, layout.SOURCES):
            continue
        if path.name == DICTIONARY:
            read_dictionary(folder)
        elif not digests.matches(path):
            twins = [other.read_bytes() for other in models if path in models and other.is_file()]
            if (content := next((c for c in (*spare_contents, *twins) if digests.would_match(path, c)), None)) is None:
                raise DamagedFileError(path, "it does not match its digest" if path.exists() else "it has gone")
            write_whole(path, content)
            restored.append(path)
    write_page_and_tables(summary, folder, (folder / EXPERIMENT).read_text("utf-8"))
    if not is_whole(folder / EVENTS):
        replace_events(scalars_of(summary), folder / EVENTS)
    return restored


def _write_files(results: Results, summary: Json, folder: Path) -> Json:
    """Writes the models, pictures and updates, and gives the summary with their digests."""
    make_folder(folder)
    migrations.move_private_files(folder)
    write_whole(folder / EXPERIMENT, experiment_yaml(results.experiment))
    results.model.save(folder / MODEL)
    written = [folder / EXPERIMENT, folder / MODEL]
    if results.training:
        is_best = results.training.best_round == len(results.training.history.rounds)
        final = results.model.with_weights(results.training.final)
        (final if is_best else final.unfitted()).save(folder / layout.FINAL)
        written.append(folder / layout.FINAL)
    if results.reference:
        results.reference.save(folder / DRIFT_REFERENCE)
        written.append(folder / DRIFT_REFERENCE)
    digests = digests_of(folder, written)
    if results.findings:
        found = _with_earlier_names(results.findings.dictionary, folder)
        found.save(folder / DICTIONARY)
        digests[DICTIONARY], summary = dictionary_digest(found), with_names_from(found, summary)
    summary = _with_findings(summary | {"digests": digests})
    write_private_digests(folder, summary, list(_write_private_files(results, folder)))
    return summary


def _with_findings(summary: Json) -> Json:
    return summary | {"findings": [finding.as_written() for finding in findings_of(summary)]}


def pictures_of(results: Results) -> dict[str, bytes]:
    """The pictures that the run's summary names, by their paths in its folder."""
    contents = dict(heatmap_files(results.monitored) if results.monitored else [])
    contents |= picture_files(results.search) if results.search else []
    contents |= {file: overlay.picture for file, _, overlay in results.overlays.files()}
    for number, concept in enumerate(results.findings.concepts if results.findings else []):
        contents |= {picture_file(number, rank): jpeg for rank, (_, jpeg) in enumerate(concept.gallery)}
    return contents


def _write_private_files(results: Results, folder: Path) -> Iterator[Path]:
    """Writes the run's files under `private/`, and yields every file there that is to get a digest."""
    private, provenance, contents = folder / layout.PRIVATE, results.provenance, pictures_of(results)
    if (training := results.training) and training.resumable:
        state = Stored(history=training.history, state=training.resumable)
        contents[f"{layout.PRIVATE}/{layout.TRAINING_STATE}"] = pack(state)
    fingerprints = json_with_digest({"format": 1, "data": fingerprints_of(results)})
    for name, content in (contents | {f"{layout.PRIVATE}/{layout.FINGERPRINTS}": fingerprints.encode()}).items():
        write_whole(folder / name, content)
        yield folder / name
    if results.search and save_regions(results.search, private / layout.REGIONS):
        yield private / layout.REGIONS
    if results.training and results.training.personal:
        save_personal(results.training.personal, private / layout.PERSONAL)
        yield private / layout.PERSONAL
    for round_number, updates in [(None, provenance.whole_run), *provenance.rounds] if provenance else []:
        updates.save(path := private / layout.contributions_file(round_number))
        yield path
    for path in (*private.glob(layout.SOURCES), *private.glob(f"{layout.SITES}/*/account.*")):
        sync(path)
        yield path


def _with_earlier_names(found: Dictionary, folder: Path) -> Dictionary:
    """The dictionary with the names that the user gave its concepts in this folder, so a second pull keeps them."""
    with suppress(InputError):
        if dictionary_digest(earlier := Dictionary.load(folder)) == dictionary_digest(found):
            return found.model_copy(update={"renamed": earlier.renamed})
    return found


def _why_no_summary(folder: Path) -> InputError:
    if is_recording(folder):
        return InputError(f"{folder} is a recording, which only trace, explain, predict, evaluate and export can use.")
    if is_site_copy(folder):
        return InputError(f'{folder} is a site\'s own copy of a run. "fedcore site report" shows it.')
    if (folder / layout.WORK).exists():
        return migrations.unfinished(folder)
    if (folder / layout.IDENTITY).exists():
        return InputError(f"The run in {folder} has not finished. Give the command that began it again to resume.")
    return InputError(f"{folder} is not a run folder: it has no {SUMMARY}. Give the --out folder of a run.")

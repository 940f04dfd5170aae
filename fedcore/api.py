"""The Python API. Later releases keep the names that this module offers, while other modules may change."""

import asyncio
import os
import sys
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, get_args

import numpy as np
import structlog
from PIL import Image

from fedcore.analyses.provenance.rankings import SiteScore, Trace
from fedcore.bus.jetstream import connect
from fedcore.core import own_code
from fedcore.core.aio import run_sync
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.logs import log_nothing
from fedcore.data.intensity import DeepImage
from fedcore.data.readers.bitmaps import from_pillow, from_samples
from fedcore.data.readers.decoding import Frames
from fedcore.data.readers.images import from_array
from fedcore.hub.client import HubClient, client_for
from fedcore.hub.config import access_to
from fedcore.local import comparing
from fedcore.local.launch import run_locally
from fedcore.local.new_data import drift_at
from fedcore.local.planning import planned, submit_all
from fedcore.local.progress import ProgressLine
from fedcore.local.results import fetch, write_fetched
from fedcore.local.sources import Sources
from fedcore.local.uploads import sources_going_on
from fedcore.models.classifier import ModelConfig
from fedcore.models.inputs import Input, read_inputs
from fedcore.runs.folder import read_model, read_summary
from fedcore.runs.inference import Explanation, Heatmap, Prediction, explanations, screened_predictions
from fedcore.runs.layout import REPORT
from fedcore.runs.recording import is_recording
from fedcore.runs.report import findings_of
from fedcore.runs.tracers import tracer_of
from fedcore.spec.experiment import Spec
from fedcore.spec.loading import as_text
from fedcore.spec.sweep import Variant, load_variants, variants_from

if TYPE_CHECKING:
    import torch

__all__ = ["Explanation", "FedcoreError", "Heatmap", "InputError", "Prediction", "Run", "SiteScore", "Trace"]
__all__ += ["Hub", "compare", "run", "sweep", "trace"]

_Path = str | os.PathLike[str]
_Given = _Path | np.ndarray | Image.Image
_Inputs = _Given | Iterable[_Given]
_T = TypeVar("_T")
_Experiment = _Path | Mapping[str, Any]
_Data = _Path | Mapping[str, _Path]


class Run:
    """A run folder: that of a finished run, or of one that was stopped after its model had been tested.

    The methods take one input or several, and always return a list. An input is a file, a folder, a text, a PIL image,
    or a uint8 array of (height, width) or (height, width, 3). A model that has an intensity scale also takes arrays of
    wider types, in its images' units. An input that cannot be used raises InputError.

    Args:
        folder: The folder that `run`, `fedcore run` or `fedcore pull` wrote.
        code: The Python file of a model of your own, which is run only if you name it here.

    Attributes:
        folder: Its absolute path.
        report: The path of report.html.
        summary: summary.json, as a dict. It is empty for a recording of Flower, which has no report either.

    Example:
        >>> Run("runs/first").summary["test"]["accuracy"]
    """

    def __init__(self, folder: _Path, *, code: _Path | None = None) -> None:
        own_code.allow([Path(code).expanduser()] if code else [])
        self.folder = Path(folder).expanduser().absolute()
        self.report = self.folder / REPORT
        self.summary: dict[str, Any] = {} if is_recording(self.folder) else read_summary(self.folder, so_far=True)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def findings(self) -> list[str]:
        """The sentences that the report opens with.

        Returns:
            One sentence for each finding. Their wording may change between releases.

        Example:
            >>> print(*Run("runs/first").findings, sep="\\n")
        """
        return [finding.sentence for finding in findings_of(self.summary)] if self.summary else []

    def predict(self, inputs: _Inputs, *, site: str | None = None, frames: Frames | None = None) -> list[Prediction]:
        """Predicts each input's class, labels, value or mask with the run's best model.

        Args:
            inputs: One input or several.
            site: With `train.personalize`, the site whose personalised layers to use.
            frames: Which frame of a volume or a film to read: `first` or `middle`.

        Returns:
            A Prediction for each input.

        Example:
            >>> [one.label for one in Run("runs/first").predict("new-photos")]
        """
        model = read_model(self.folder, site)
        return list(screened_predictions(self.folder, model, _read(model.card, inputs, frames)))

    def module(self, *, site: str | None = None) -> "torch.nn.Module":
        """The run's best model as a torch module, on the CPU and in evaluation mode, as `fedcore export` writes it.

        It maps float32 (images, channels, *shape), from 0 to 1, to the logits of `summary["classes"]`, or to the value.
        `preprocess` gives such a batch. A model of texts maps their token ids.

        Args:
            site: With `train.personalize`, the site whose personalised layers to use.

        Returns:
            A new module, whose parameters can be trained.

        Example:
            >>> run = Run("runs/first")
            >>> run.module()(run.preprocess("new-photos")).softmax(dim=1)
        """
        from fedcore.runs.export import standalone

        return standalone(read_model(self.folder, site))

    def preprocess(self, inputs: _Inputs, *, frames: Frames | None = None) -> "torch.Tensor":
        """Reads, resizes and crops inputs as the run did.

        Args:
            inputs: One input or several.
            frames: Which frame of a volume or a film to read: `first` or `middle`.

        Returns:
            A batch for `module`.

        Example:
            >>> Run("runs/first").preprocess("new.jpg").shape
        """
        from fedcore.runs.export import as_batch

        card = read_model(self.folder).card
        return as_batch(card, [one.content for one in _read(card, inputs, frames)])

    def drift(self, data: _Path) -> dict[str, Any]:
        """Tests whether new data still resembles the run's, as `fedcore drift` does.

        Args:
            data: A folder, a table or a dataset file. It needs no labels.

        Returns:
            `drifted`, with the test's `p`, the number of `examples`, their `shift`, and how many are `unfamiliar`.

        Example:
            >>> Run("runs/first").drift("new-photos")["drifted"]
        """
        return drift_at(self.folder, Path(data).expanduser(), ProgressLine(is_quiet=True)).as_written()

    def explain(
        self,
        inputs: _Inputs,
        *,
        label: str | None = None,
        concepts: bool = True,
        site: str | None = None,
        frames: Frames | None = None,
    ) -> list[Explanation]:
        """Classifies inputs, and explains each prediction by a saliency map, concepts and provenance.

        Args:
            inputs: One input or several.
            label: The class to explain. By default, the predicted one.
            concepts: Whether to segment each image and look for the run's concepts, which is the slow part.
            site: With `train.personalize`, the site whose personalised layers to use. Provenance is then left out.
            frames: Which frame of a volume or a film to read: `first` or `middle`.

        Returns:
            An Explanation for each input.

        Example:
            >>> (explanation,) = Run("runs/first").explain("new.jpg", label="cat")
            >>> explanation.heatmap.picture.save("heatmap.png")
        """
        model = read_model(self.folder, site)
        readable = _read(model.card, inputs, frames)
        with _gradients_on():
            return list(
                explanations(self.folder, model, readable, label, warnings.warn, concepts=concepts, sites=not site)
            )

    def trace(
        self,
        inputs: _Inputs,
        *,
        round: int | None = None,
        layers: bool = False,
        frames: Frames | None = None,
        label: str | None = None,
    ) -> list[Trace]:
        """Ranks the sites by their contribution to each prediction. The run needs a `provenance` section.

        Args:
            inputs: One input or several.
            round: A kept round, to trace by TraceFL. By default the whole run is traced.
            layers: Whether to break each site's score down by layer.
            frames: Which frame of a volume or a film to read: `first` or `middle`.
            label: The class or label to trace. By default, the predicted or most likely one.

        Returns:
            A Trace for each input, with the most responsible site first.

        Example:
            >>> Run("runs/first").trace("new.jpg")[0].sites[0].site
        """
        with _gradients_on():
            config, tracer = tracer_of(self.folder, round, layers, label=label)
            return list(tracer(_read(config, inputs, frames)))


def run(
    experiment: _Experiment,
    *,
    out: _Path,
    data: _Data | None = None,
    sites: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    go_on_from: _Path | None = None,
    quiet: bool = False,
) -> Run:
    """Runs a federation on this machine, as `fedcore run` does. It blocks until the end, and the same call resumes.

    Args:
        experiment: An Experiment's YAML file, or a dict of what it would hold.
        out: The run folder.
        data: One dataset to partition among simulated sites, or each site's own dataset by the site's name.
        sites: The number of sites among which to partition one dataset.
        split: The partition: `iid` by default, or a non-IID one such as `dirichlet:0.5`.
        limit: Read only a sample of this many examples of each dataset.
        go_on_from: A finished run to go on from, as with `--from`. Its data is then the default.
        quiet: Whether to keep progress and warnings off stderr.

    Returns:
        The finished Run.

    Raises:
        InputError: An argument, the Experiment or the data is invalid.
        FedcoreError: The run failed.

    Example:
        >>> run("experiment.yaml", data="photos", sites=3, out="runs/first").findings
    """
    variants, beside = _variants(experiment)
    if len(variants) > 1:
        raise InputError("The Experiment lists several values for a setting, which makes a sweep. Call sweep().")
    return _run_all(variants, beside, out, _Where(data, sites, split, limit), go_on_from, quiet)[0]


def sweep(
    experiment: _Experiment,
    *,
    out: _Path,
    data: _Data | None = None,
    sites: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    go_on_from: _Path | None = None,
    quiet: bool = False,
) -> list[Run]:
    """Runs an Experiment that lists several values for some settings, once for each combination.

    Args:
        experiment: The Experiment. All other arguments are those of `run`.
        out: The folder that is to hold the runs' folders.

    Returns:
        The finished Runs.

    Example:
        >>> [one.summary["train"]["bestRound"] for one in sweep("rates.yaml", data="photos", sites=3, out="runs/rates")]
    """
    return _run_all(*_variants(experiment), out, _Where(data, sites, split, limit), go_on_from, quiet)


def compare(first: _Path, second: _Path, *, data: _Path | None = None) -> dict[str, Any]:
    """Sets two finished runs side by side, with paired tests where their data is on this machine.

    Args:
        first: A run folder.
        second: Another.
        data: Other labelled data to pair them on. By default, the examples that both runs tested on.

    Returns:
        What `fedcore compare --json` prints.

    Example:
        >>> compare("runs/first", "runs/second")["paired"]["differ"]
    """
    folders, other = [Path(one).expanduser() for one in (first, second)], Path(data).expanduser() if data else None
    return comparing.compare(folders, other, None, ProgressLine(is_quiet=True).progress_of)


class Hub:
    """A hub, as the commands with `--hub` reach it. Each method connects anew, so an instance holds no connection.

    Args:
        address: A hub's folder, a submitter's file or a URL. By default, `FEDCORE_HUB`.

    Example:
        >>> hub = Hub("ada.json")
        >>> (name,) = hub.submit("experiment.yaml")
        >>> hub.wait(name)
        >>> hub.pull(name, out="runs/first").findings
    """

    def __init__(self, address: _Path | None = None) -> None:
        self._access = access_to(os.fspath(address) if address else os.environ.get("FEDCORE_HUB"))

    def submit(self, experiment: _Experiment, *, go_on_from: _Path | None = None) -> list[str]:
        """Asks the hub to run an Experiment. Asking again changes nothing.

        Args:
            experiment: An Experiment's YAML file, or a dict of what it would hold.
            go_on_from: The folder of a finished run to go on from.

        Returns:
            The run's name, or those of a sweep's runs.

        Example:
            >>> (name,) = hub.submit("experiment.yaml")
        """
        runs = list(planned(*_variants(experiment), _folder(go_on_from), partial(print, file=sys.stderr)))
        return list(self._at(lambda client: submit_all(client, runs)))

    def runs(self) -> list[dict[str, Any]]:
        """The runs that this login may read.

        Returns:
            What `fedcore status --json` prints.

        Example:
            >>> {run["name"]: run["state"] for run in hub.runs()}
        """
        return [view.as_written() for view in self._at(lambda client: client.list_runs())]

    def status(self, name: str) -> dict[str, Any]:
        """The state and progress of one run.

        Args:
            name: The run's name.

        Returns:
            What `fedcore status NAME --json` prints.

        Example:
            >>> hub.status("first")["progress"]
        """
        return self._at(lambda client: client.find(name)).as_written()

    def wait(self, name: str, *, timeout: float | None = None) -> None:
        """Blocks until a run has succeeded. It keeps waiting if the hub becomes unreachable meanwhile.

        Args:
            name: The run's name.
            timeout: Seconds after which to give up. The run goes on.

        Raises:
            FedcoreError: The run failed or was cancelled.
            TimeoutError: The time is up.

        Example:
            >>> hub.wait("first", timeout=3600)
        """
        self._at(lambda client: asyncio.wait_for(client.until_success(name), timeout))

    def pull(self, name: str, *, out: _Path, so_far: bool = False) -> Run:
        """Writes a run's folder.

        Args:
            name: The run's name.
            out: The run folder.
            so_far: If it has not finished, whether to write its last committed model.

        Returns:
            The Run.

        Example:
            >>> hub.pull("first", out="runs/first").summary["test"]
        """
        view, results = self._at(lambda client: fetch(client, name, so_far))
        if isinstance(results, list):
            raise InputError(
                f'"{name}" is a schedule of checks for drift, and has no model. events() gives its checks.'
            )
        write_fetched(view, results, Path(out).expanduser())
        return Run(out)

    def events(self, name: str) -> list[dict[str, Any]]:
        """What has happened in a run so far, oldest first.

        Args:
            name: The run's name.

        Returns:
            A dict for each event, whose `kind` is `round`, `findings` or `drift`.

        Example:
            >>> [one["scalars"]["val/loss"] for one in hub.events("first") if one["kind"] == "round"]
        """

        async def read(client: HubClient) -> list[dict[str, Any]]:
            run = (await client.find(name)).requested.request.id
            return [event.model_dump() async for event in client.events(run).unread()]

        return self._at(read)

    def suspend(self, name: str) -> None:
        """Pauses the run of this name. Nothing is lost."""
        self._at(lambda client: client.set_desired_state(name, "suspend"))

    def resume(self, name: str) -> None:
        """Goes on with the run of this name, if it is suspended or has failed."""
        self._at(lambda client: client.set_desired_state(name, "run"))

    def cancel(self, name: str) -> None:
        """Ends the run of this name for good."""
        self._at(lambda client: client.set_desired_state(name, "cancel"))

    def delete(self, name: str) -> None:
        """Removes the run of this name, which must have ended, with its results."""
        self._at(lambda client: client.delete(name))

    def _at(self, act: Callable[[HubClient], Awaitable[_T]]) -> _T:
        async def connected() -> _T:
            async with connect(self._access.login, retry_forever=False) as js:
                return await act(client_for(js, self._access))

        _log_nothing_by_default()
        return run_sync(connected())


def trace(
    run: _Path, inputs: _Inputs, *, round: int | None = None, layers: bool = False, frames: Frames | None = None
) -> list[Trace]:
    """Ranks the sites by their contribution to each prediction. It is short for `Run(run).trace(inputs)`.

    Args:
        run: The run folder.
        inputs: One input or several, as for `Run`.
        round: A kept round, to trace by TraceFL. By default the whole run is traced.
        layers: Whether to break each site's score down by layer.
        frames: Which frame of a volume or a film to read: `first` or `middle`.

    Returns:
        A Trace for each input, with the most responsible site first.

    Example:
        >>> trace("runs/first", "new.jpg")[0].sites[0].site
    """
    return Run(run).trace(inputs, round=round, layers=layers, frames=frames)


class _Where(NamedTuple):
    """The arguments that say where a run's data is."""

    data: _Data | None
    sites: int | None
    split: str | None
    limit: int | None

    def sources(self, spec: Spec) -> Sources:
        data, sites, split, limit = self
        for name, count in (("sites", sites), ("limit", limit)):
            if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
                raise InputError(f"{name} must be a whole number from 1, not {count!r}.")
        if data is None:
            raise InputError("Give the data: one dataset, or each site's own by the site's name.")
        if not isinstance(data, Mapping):
            return Sources.given(spec, Path(data).expanduser(), sites, split, [], limit)
        if any("=" in name[1:] for name in data) or sites or split or not data:
            raise InputError('Give each site\'s data under a name without "=", and then neither sites nor split.')
        return Sources.given(spec, None, None, None, [f"{name}={os.fspath(at)}" for name, at in data.items()], limit)


def _variants(experiment: _Experiment) -> tuple[list[Variant], Path]:
    """The runs that an Experiment asks for, and the folder against which its relative paths are resolved."""
    if isinstance(experiment, Mapping):
        return variants_from(as_text(experiment)), Path()
    return load_variants(file := Path(experiment).expanduser()), file.parent


def _run_all(
    variants: list[Variant], beside: Path, out: _Path, where: _Where, go_on_from: _Path | None, quiet: bool
) -> list[Run]:
    _log_nothing_by_default()
    runs, earlier = [], _folder(go_on_from)
    with ProgressLine(is_quiet=quiet) as progress:
        for one in planned(variants, beside, earlier, progress.say):
            if earlier:
                sources = sources_going_on(earlier, where.sources(one.experiment.spec) if any(where) else None)
            else:
                sources = where.sources(one.experiment.spec)
            run_locally(one.experiment, sources, folder := one.folder_in(Path(out).expanduser()), progress, one.upload)
            runs.append(Run(folder))
    return runs


def _folder(given: _Path | None) -> Path | None:
    return Path(given).expanduser() if given else None


def _log_nothing_by_default() -> None:
    if not structlog.is_configured():
        log_nothing()


def _gradients_on() -> AbstractContextManager[None]:
    """Undoes the caller's torch.no_grad() or torch.inference_mode()."""
    import torch

    return torch.inference_mode(False)


def _read(config: ModelConfig, inputs: _Inputs, frames: Frames | None) -> Iterator[Input]:
    if frames not in (None, *get_args(Frames)):
        raise InputError(f'frames must be "first" or "middle", not {frames!r}.')
    several = [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image) else inputs
    return (found for index, one in enumerate(several) for found in _read_one(config, one, f"inputs[{index}]", frames))


def _read_one(config: ModelConfig, given: _Given, name: str, frames: Frames | None) -> Iterable[Input]:
    def refuse(name: str, reason: str) -> None:
        raise InputError(f"Cannot use {name}: {reason}.")

    if isinstance(given, str | os.PathLike):
        return read_inputs(config, [os.fspath(given)], refuse, frames)
    if config.reads_texts:
        refuse(name, "the run's model reads texts")
    if config.reads != "images":
        refuse(name, f"the run's model reads {config.reads}. Give its file")
    scale = config.imaging.scale
    image = from_pillow(given) if isinstance(given, Image.Image) else np.asarray(given)
    if isinstance(image, np.ndarray):
        is_shaped = image.size and image.ndim >= 2 and image.shape[2:] in [(), (1,), (3,), (4,)]
        is_deep = scale is not None and image.dtype.kind in "iuf" and image.itemsize > 1
        if not (is_shaped and (is_deep or image.dtype == np.uint8)):
            refuse(name, f"it is {image.dtype} {image.shape}. Give a list of uint8 arrays, each (height, width, 3)")
        image = from_samples(image) if is_deep else from_array(image)
    return [Input(name, "", image.as_rgb(scale) if isinstance(image, DeepImage) else image)]

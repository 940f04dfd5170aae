"""The Python API. Later releases keep the names that this module offers, while other modules may change."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, get_args

import numpy as np
import structlog
from PIL import Image

from fedcore.analyses.provenance.rankings import SiteScore, Trace
from fedcore.core import own_code
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.logs import log_nothing
from fedcore.data.intensity import DeepImage
from fedcore.data.readers.bitmaps import from_pillow, from_samples
from fedcore.data.readers.decoding import Frames
from fedcore.data.readers.images import from_array
from fedcore.local.code_files import with_code_pinned
from fedcore.local.launch import run_locally
from fedcore.local.progress import ProgressLine
from fedcore.local.sources import Sources
from fedcore.local.uploads import files_of
from fedcore.models.classifier import ModelConfig
from fedcore.models.inputs import Input, read_inputs
from fedcore.runs.folder import read_model, read_summary
from fedcore.runs.inference import Explanation, Heatmap, Prediction, explanations, predictions
from fedcore.runs.layout import REPORT
from fedcore.runs.recording import is_recording
from fedcore.runs.report import findings_of
from fedcore.runs.tracers import tracer_of
from fedcore.spec.loading import as_text, experiment_from, load_experiment

__all__ = ["Explanation", "FedcoreError", "Heatmap", "InputError", "Prediction", "Run", "SiteScore", "Trace"]
__all__ += ["run", "trace"]

_Path = str | os.PathLike[str]
_Given = _Path | np.ndarray | Image.Image
_Inputs = _Given | Iterable[_Given]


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
        """Predicts for inputs with the run's best model.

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
        return list(predictions(model, _read(model.card, inputs, frames)))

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
    experiment: _Path | Mapping[str, Any],
    *,
    out: _Path,
    data: _Path | Mapping[str, _Path],
    sites: int | None = None,
    split: str | None = None,
    limit: int | None = None,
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
        quiet: Whether to keep progress and warnings off stderr.

    Returns:
        The finished Run.

    Raises:
        InputError: An argument, the Experiment or the data is invalid.
        FedcoreError: The run failed.

    Example:
        >>> run("experiment.yaml", data="photos", sites=3, out="runs/first").findings
    """
    for name, count in (("sites", sites), ("limit", limit)):
        if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
            raise InputError(f"{name} must be a whole number from 1, not {count!r}.")
    if isinstance(experiment, Mapping):
        asked, beside = experiment_from(as_text(experiment)), Path()
    else:
        asked, beside = load_experiment(file := Path(experiment).expanduser()), file.parent
    asked = with_code_pinned(asked, beside)
    if isinstance(data, Mapping):
        if any("=" in name[1:] for name in data) or sites or split or not data:
            raise InputError('Give each site\'s data under a name without "=", and then neither sites nor split.')
        sources = Sources.given(asked.spec, None, None, None, [f"{n}={os.fspath(at)}" for n, at in data.items()], limit)
    else:
        sources = Sources.given(asked.spec, Path(data).expanduser(), sites, split, [], limit)
    if not structlog.is_configured():
        log_nothing()
    with ProgressLine(is_quiet=quiet) as progress:
        upload = files_of(asked, beside, progress.say)
        run_locally(asked, sources, Path(out).expanduser(), progress, upload)
    return Run(out)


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

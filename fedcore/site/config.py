"""A site's configuration: site.yaml, whose paths are relative to it, and the worker's settings derived from it."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, field_validator

from fedcore.bus.accounts import site_user
from fedcore.bus.connection import Login
from fedcore.bus.settings import GivenLogin, Probes, ProgramSettings
from fedcore.bus.subjects import is_site_name, token
from fedcore.core import own_code
from fedcore.core.errors import InputError
from fedcore.core.values import Value
from fedcore.core.webhook import WebhookAddress, from_environment
from fedcore.protocol.site import PoolPrecision
from fedcore.site.policy import Policy
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.loading import load_section
from fedcore.spec.sections import Matching, Section

FORMAT, SUFFIXES = 1, (".yaml", ".yml")
ADDRESS = r"(tls|wss|nats)://[^,@ ]+"


class PoolSettings(Section):
    precision: PoolPrecision = "bfloat16"


class SiteSettings(Value):
    name: str
    datasets: dict[str, DatasetSpec]
    state: Path
    cache: Path
    records: Path | None = None  # for the audit log, and all else that outlasts runs. By default, `state`.
    policy: Policy = Policy()
    pool: PoolSettings | None = None
    keeps_results: bool = False  # whether it keeps each run's model, and its own pictures
    seal_secret: str | None = None  # for the seals of its data. By default, its password.
    webhook: WebhookAddress | None = None

    @property
    def records_folder(self) -> Path:
        return self.records or self.state

    def run_folder(self, run: str) -> Path:
        return self.state / token(run)

    def corrections_file(self, dataset: str) -> Path:
        """Where `fedcore site review` records its decisions."""
        return self.records_folder / f"corrections.{token(dataset)}.csv"

    def dataset(self, name: str) -> DatasetSpec:
        """A dataset, with the decisions that have been recorded so far."""
        spec, recorded = self.datasets[name], self.corrections_file(name)
        return spec.model_copy(update={"corrections": (*spec.corrections, recorded)}) if recorded.exists() else spec


class InferenceSettings(ProgramSettings):
    cache: Path  # the worker's


class HostedSite(Value):
    login: GivenLogin
    site: SiteSettings


class WorkerSettings(ProgramSettings):
    format: Literal[2] = 2  # type: ignore[assignment]
    sites: list[HostedSite]

    @field_validator("format", mode="before")
    @classmethod
    def _reject_format_1(cls, given: object) -> object:
        if given == 1:
            raise ValueError('format 1 is no longer read. Write "format": 2, which gives each site the default policy')
        return given


class SiteFile(Section):
    format: int = FORMAT
    """The version of this file's format."""
    name: str
    """As the hub knows the site."""
    hub: Annotated[str, Matching(f"{ADDRESS}(,{ADDRESS})*", "Write tls://HOST:PORT or wss://HOST.")] | None = None
    """`tls://HOST:PORT`, or `wss://HOST` for port 443. By default, the address in the credentials."""
    credentials: Path = Path("login.json")
    """The file that the hub's administrator sent."""
    authority: Path | None = None
    """A PEM file of certificates to trust beside the hub's own, as for a proxy that opens TLS."""
    proxy: str | None = None
    """For `wss://`: `http://[USER:PASSWORD@]HOST:PORT`. By default `HTTPS_PROXY` and `NO_PROXY` decide."""
    datasets: dict[str, DatasetSpec] = Field(default_factory=dict)
    """By the name that an Experiment's `spec.dataset` gives: a path, or a [dataset file](data-formats.md)'s fields."""
    models: Path | None = None
    """A folder from `fedcore models fetch`. With one, nothing is downloaded."""
    code: tuple[Path, ...] = ()
    """Python files that a run may use as [its own code](../how-to/bring-your-own-code.md#on-a-hub)."""
    state: Path = Path("state")
    """For the audit log, approvals, the spent budget, runs and their results. Back it up."""
    cache: Path | None = None
    """For segments and embeddings. By default, in `state`."""
    policy: Policy = Policy()
    webhook: WebhookAddress | None = from_environment()
    """An address that is [told](../how-to/follow-runs.md#notifications) when a run waits for approval here. By default,
    `FEDCORE_WEBHOOK`."""
    probes: Probes | None = None
    """A `host` and `port` at which to serve [health checks and metrics](services.md)."""
    pool: PoolSettings | None = None
    """`{}` shares the segmenting with [a pool of GPUs](../how-to/customise-concepts.md#a-pool-of-gpus)."""

    @field_validator("format")
    @classmethod
    def _is_known(cls, given: int) -> int:
        if given != FORMAT:
            raise ValueError(f"is {given}, and this fedcore reads {FORMAT}. Upgrade fedcore.")
        return given

    @field_validator("name")
    @classmethod
    def _is_valid_name(cls, name: str) -> str:
        if not is_site_name(name):
            raise ValueError('must be the name that "fedcore site add" was given.')
        return name

    @classmethod
    def load(cls, path: Path) -> Self:
        given, here = load_section(cls, path, "the site's name"), path.absolute().parent
        paths = {name: here / value.expanduser() for name, value in given if isinstance(value, Path)}
        datasets = {name: spec.below(here) for name, spec in given.datasets.items()}
        own_code.allow(here / file.expanduser() for file in given.code)
        for spec in datasets.values():
            spec.allow_its_code()
        return given.model_copy(update=paths | {"datasets": datasets})

    def login(self) -> Login:
        """Reads the credentials. No error quotes the file, as it holds a password."""
        try:
            stored = json.loads(self.credentials.read_bytes())
            extra = [self.authority.read_text(errors="replace")] if self.authority else []
            trusted = "\n".join(filter(None, [stored.get("authority"), *extra])) or None
            login = Login(**stored | {"url": self.hub or stored["url"], "authority": trusted, "proxy": self.proxy})
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Put it there, or correct its path."
            ) from None
        except (ValidationError, ValueError, TypeError, KeyError, AttributeError):
            which = f"{self.credentials} or {self.authority}" if self.authority else self.credentials
            raise InputError(f"{which} is damaged. Copy it again, unchanged, from whoever sent it.") from None
        if login.user != site_user(self.name):
            raise InputError(
                f'{self.credentials} is not for the site "{self.name}". Check the name, or ask for its own.'
            )
        return login

    def settings(self) -> SiteSettings:
        return SiteSettings(
            name=self.name,
            datasets=self.datasets,
            state=self.state,
            cache=self.cache or self.state / "cache.d",
            policy=self.policy,
            pool=self.pool,
            keeps_results=True,
            webhook=self.webhook,
        )

    def use_its_models(self) -> None:
        """Turns downloads off if `models` is set. Call it before huggingface_hub is imported."""
        if self.models:
            os.environ.update(FEDCORE_MODELS=str(self.models), HF_HUB_OFFLINE="1")


def worker_settings(path: Path) -> WorkerSettings:
    """Reads a site.yaml, or the JSON settings with which one worker serves many sites."""
    if path.suffix.lower() not in SUFFIXES:
        return WorkerSettings.read(path)
    (site := SiteFile.load(path)).use_its_models()
    return WorkerSettings(probes=site.probes, sites=[HostedSite(login=site.login(), site=site.settings())])


def starter(name: str, url: str, other_url: str | None) -> str:
    """The text of a new site's site.yaml."""
    other = f"# hub: {other_url}  # the hub's other address\n" if other_url else ""
    return f"""\
# "fedcore site check site.yaml" tests all of this. Paths are relative to this file.
format: {FORMAT}
name: {json.dumps(name, ensure_ascii=False)}
hub: {url}
{other}credentials: login.json
# proxy: http://proxy.example.org:3128  # for a wss:// address. By default, HTTPS_PROXY.

datasets:  # under the names that the consortium has agreed on
  example: /path/to/class-folders

# models: models  # a folder from "fedcore models fetch". With one, nothing is downloaded.
state: state

policy:
  approval: true  # each run waits for "fedcore site approve"
  consent: []  # for every run: updates, gradients. "fedcore site approve --consent" gives it for one.
  thumbnails: false  # may pixels and file names leave?
  leastGroup: 3  # the fewest patients in a class, sample or group that a figure rests on
  # secureAggregation: true
  # epsilon: 8  # a privacy budget for each dataset, over all runs
"""

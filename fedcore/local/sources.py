"""Where a simulation's sites get their data: one dataset that is partitioned among them, or a path each."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Self

from fedcore.bus.subjects import is_site_name
from fedcore.core.errors import InputError, suggestion
from fedcore.data.manifest import Manifest, Progress
from fedcore.data.partition import Sharding, by_site
from fedcore.data.recorded_splits import Place, with_splits
from fedcore.data.scanning import scan, sites_in, spec_of
from fedcore.runs.summary import Local
from fedcore.spec.experiment import Spec

FORMAT = 2  # 1 is fedcore 0.1.0's, whose runs were split by hash alone


@dataclass(frozen=True)
class Sources:
    offered: dict[str, Path]  # by site
    sharding: Sharding | None = None  # set when they all name the same dataset
    excluded: tuple[str, ...] = ()
    limit: int | None = None  # of the examples that are read from each dataset
    by_column: bool = False  # they all name the same dataset, and its table says which site has each example
    by_hash_alone: bool = False  # split the examples as fedcore 0.1.0 did, for a run that began there
    earlier_splits: Mapping[str, Mapping[str, Place]] = field(default_factory=dict)  # by site, from an earlier run
    kept_states: Mapping[str, Path] = field(default_factory=dict)  # by site: what it kept of the run that goes on

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The paths of the sites that take part."""
        return {site: path for site, path in self.offered.items() if site not in self.excluded}

    @classmethod
    def given(
        cls, spec: Spec, data: Path | None, sites: int | None, split: str | None, pairs: list[str], limit: int | None
    ) -> Self:
        """Parses the data options of `fedcore run`."""
        for path in [data] if data else paths_by_site(pairs).values():
            spec_of(path).allow_its_code()
        count = sites or (spec.participation.sites if "sites" in spec.participation.model_fields_set else None)
        if pairs and not (data or sites or split):
            return cls(paths_by_site(pairs), limit=limit)
        if data and not (sites or split or pairs) and (names := _sites_named_in(data, bool(count))):
            return cls(dict.fromkeys(names, data), limit=limit, by_column=True)
        if data and count and not pairs:
            paths = {f"site-{number}": data for number in range(1, count + 1)}
            return cls(paths, Sharding.parse(split or "iid"), limit=limit)
        raise InputError(
            "Give either --data PATH --sites N, or --site NAME=PATH for each site. "
            "--data alone is for a table that has a column of sites."
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] not in range(1, FORMAT + 1):
                raise InputError(f"{path} was written by a newer fedcore. Upgrade fedcore.")
            sharding = None if stored["sharding"] is None else Sharding(**stored["sharding"])
            paths = {site: Path(given) for site, given in stored["paths"].items()}
            by_hash_alone = stored["format"] == 1 or stored.get("byHashAlone", False)
            return cls(paths, sharding, (), stored.get("limit"), stored.get("byColumn", False), by_hash_alone)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged. Copy it again from the run that made it.") from None

    def as_json(self) -> str:
        paths = {site: str(path.resolve()) for site, path in self.offered.items()}
        stored = {"format": FORMAT, "paths": paths, "sharding": self.sharding and asdict(self.sharding)}
        optional = {"limit": self.limit, "byColumn": self.by_column, "byHashAlone": self.by_hash_alone}
        return json.dumps(stored | {name: value for name, value in optional.items() if value}, indent=1)

    def described(self) -> Local:
        """The command that repeats the run, for its report. It has no paths, as a report is passed around."""
        if self.sharding:
            data = ["--data", "PATH", "--sites", str(len(self.offered)), "--split", str(self.sharding)]
        elif self.by_column:
            data = ["--data", "PATH"]
        else:
            data = [word for site in self.offered for word in ("--site", f"{site}=PATH")]
        limit = ["--limit", str(self.limit)] if self.limit else []
        return Local(shlex.join(["fedcore", "run", "experiment.yaml", *data, *limit, "--out", "RUN"]), self.limit)

    def moved(self, places: list[str]) -> Self:
        """Returns the sources at new `places`. Each is NAME=PATH or, for a partitioned dataset, its PATH."""
        if (self.sharding or self.by_column) and places:
            return replace(self, offered=dict.fromkeys(self.offered, Path(places[-1]).expanduser()))
        moved = dict(map(site_and_path, places))
        self._check_known(moved, "--data")
        return replace(self, offered=self.offered | moved)

    def without(self, sites: list[str]) -> Self:
        """Excludes sites. The others keep their shares of a partitioned dataset."""
        self._check_known(sites, "spec.participation.exclude")
        if not self.offered.keys() - sites:
            raise InputError("spec.participation.exclude names every site. Leave at least one in.")
        return replace(self, excluded=tuple(sites))

    def with_tester(self, site: str, spec: Spec) -> Self:
        """Includes an excluded site again, so that it can test the model, unless its data can no longer be read."""
        try:
            replace(self, excluded=tuple(self.offered.keys() - {site})).scan(spec, lambda _: lambda *_: None)
        except InputError:
            return self
        return replace(self, excluded=tuple(name for name in self.excluded if name != site))

    def check_apart_from(self, out: Path) -> None:
        for path in {spec_of(path).path for path in set(self.paths.values())}:
            if out.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"{out} lies inside the data, {path}, and would be read as a class. Give another --out."
                )

    def scan(self, spec: Spec, progress_of: Callable[[str], Progress]) -> dict[str, Manifest]:
        def read(path: Path, name: str, places: Mapping[str, Place]) -> Manifest:
            return with_splits(
                scan(path, spec.classes, progress_of(name), self.limit, self.by_hash_alone, spec.task), places
            )

        if not (self.sharding or self.by_column):
            return {site: read(path, site, self.earlier_splits.get(site, {})) for site, path in self.paths.items()}
        places = {digest: place for own in self.earlier_splits.values() for digest, place in own.items()}
        whole = read(next(iter(self.paths.values())), "the data", places)
        names = list(self.offered)
        shares = self.sharding.partition(whole, len(names), spec.seed) if self.sharding else by_site(whole, names)
        return {site: share for site, share in zip(names, shares, strict=True) if site in self.paths}

    def _check_known(self, sites: Iterable[str], where: str) -> None:
        for site in sites:
            if site not in self.offered:
                raise InputError(f'{where} names "{site}", which is not here. {suggestion(site, self.offered)}')


def _sites_named_in(data: Path, has_a_count: bool) -> list[str]:
    """The sites in a table's column. If the Experiment gives their number, a dataset file must name the column."""
    names = [] if has_a_count and not spec_of(data).columns.site else sites_in(data)
    for name in filterfalse(is_site_name, names):
        raise InputError(
            f"{data} has the site {name[:60]!r}, which cannot be a site's name. Give it a short, plain one."
        )
    return names


def paths_by_site(pairs: list[str]) -> dict[str, Path]:
    paths = {}
    for name, path in map(site_and_path, pairs):
        if name in paths:
            raise InputError(f'--site names "{name}" twice. Give each site its own name.')
        paths[name] = path
    return dict(sorted(paths.items()))


def site_and_path(pair: str) -> tuple[str, Path]:
    rest, _, path = pair[1:].partition("=")
    name = pair[:1] + rest  # which may begin with "="
    if not (is_site_name(name) and path):
        raise InputError(f"--site cannot be {pair!r}. Give a short name and a path, as in --site tartu=photos.")
    return name, Path(path).expanduser()

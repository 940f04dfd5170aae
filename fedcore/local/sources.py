"""Where a simulation's sites get their data: one dataset dealt out, or a path each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedcore.bus.subjects import token
from fedcore.data.dataset import scan
from fedcore.data.manifest import Manifest, Progress
from fedcore.data.shards import Sharding
from fedcore.errors import InputError
from fedcore.spec.experiment import Spec


@dataclass(frozen=True)
class Sources:
    paths: dict[str, Path]  # by site
    sharding: Sharding | None = None  # set when they all name the same dataset

    @classmethod
    def dealt(cls, path: Path, sites: int, sharding: Sharding) -> Self:
        return cls({f"site-{number}": path for number in range(1, sites + 1)}, sharding)

    @classmethod
    def named(cls, pairs: list[str]) -> Self:
        paths = {}
        for name, path in map(site_and_path, pairs):
            if name in paths:
                raise InputError(f'--site names "{name}" twice. Give each site its own name.')
            paths[name] = path
        return cls(dict(sorted(paths.items())))

    def check_apart_from(self, out: Path) -> None:
        for path in self.paths.values():
            if out.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"{out} lies inside the data, {path}, and would be read as a class. Give another --out."
                )

    def describe(self) -> str:
        return repr([[(site, str(path.resolve())) for site, path in self.paths.items()], self.sharding])

    def scan(self, spec: Spec, progress_of: Callable[[str], Progress]) -> dict[str, Manifest]:
        if self.sharding is None:
            return {site: scan(path, spec.classes, progress_of(site)) for site, path in self.paths.items()}
        whole = scan(next(iter(self.paths.values())), spec.classes, progress_of("the data"))
        hands = self.sharding.deal(whole, len(self.paths), spec.seed)
        return dict(zip(self.paths, hands, strict=True))


def site_and_path(pair: str) -> tuple[str, Path]:
    name, _, path = pair.partition("=")
    if not (name.strip() and path and name.isprintable()) or len(token(name)) > 200:
        raise InputError(f"--site cannot be {pair!r}. Give a short name and a path, as in --site tartu=photos.")
    return name, Path(path).expanduser()

import asyncio

import pytest

from fedcore.pipeline.conduct import conduct
from tests.concepts import tiles
from tests.harness import experiment_of, federation
from tests.needs import REPOSITORY


@pytest.fixture(scope="module")
def _plugins(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder := tiles.install(tmp_path_factory.mktemp("plugins")))
        patch.setenv("PYTHONPATH", f"{folder}:{REPOSITORY}")
        yield


@pytest.fixture(scope="module")
def run(nats_server, tmp_path_factory, _plugins):
    """Runs concept discovery over a real bus, with the tiles' plugins. `private` sites let no thumbnail leave."""

    def results(sites, concepts, upload=None, private=(), **spec):
        experiment = experiment_of(**spec, concepts=tiles.PLUGINS | concepts).for_sites(len(sites))

        async def go():
            async with federation(nats_server, tmp_path_factory.mktemp("run"), sites, started=[]) as bed:
                for site in sites:
                    await bed.start(site, thumbnails=site not in private)
                return await conduct(bed.coordinator(experiment.spec), experiment, upload)

        return asyncio.run(go())

    return results

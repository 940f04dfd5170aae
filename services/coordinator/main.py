"""Conducts the runs that the broker holds requests for. It keeps no state, so it may be killed at any moment."""

from fedcore.bus.link import connect
from fedcore.federation.settings import CoordinatorSettings
from fedcore.hub.coordinator import Coordinator

from ..program import run_program


async def serve(settings: CoordinatorSettings) -> None:
    async with connect(settings.login) as link:
        await Coordinator(link, settings.name, settings.storage).serve()


def main() -> None:
    run_program(__doc__, CoordinatorSettings, serve)


if __name__ == "__main__":
    main()

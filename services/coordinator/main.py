"""Conducts the runs that the broker holds requests for. It keeps no state, so it may be killed at any moment."""

from fedcore.bus.jetstream import connect
from fedcore.hub.config import CoordinatorSettings
from fedcore.hub.coordinator import Coordinator

from ..health import Health
from ..program import run_program


async def serve(settings: CoordinatorSettings, health: Health) -> None:
    async with connect(settings.login) as link:
        coordinator = Coordinator(link, settings.name, settings.storage)
        health.unready_reason = lambda: (
            link.connection.unready_reason() if coordinator.has_streams else "It has no streams yet."
        )
        await coordinator.serve()


def main() -> None:
    run_program(__doc__, CoordinatorSettings.read, serve)


if __name__ == "__main__":
    main()

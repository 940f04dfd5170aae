"""Executes the runs that the broker holds requests for. It is stateless, so it may be killed at any moment."""

from fedcore.bus.jetstream import connect
from fedcore.hub.config import CoordinatorSettings
from fedcore.hub.coordinator import Coordinator

from ..program import Health, run_program


async def serve(settings: CoordinatorSettings, health: Health) -> None:
    async with connect(settings.login) as js:
        coordinator = Coordinator(js, settings.name, settings.storage, settings.webhook)
        health.unready_reason = lambda: (
            js.connection.unready_reason() if coordinator.has_streams else "It has no streams yet."
        )
        await coordinator.serve()


def main() -> None:
    run_program(__doc__, CoordinatorSettings.read, serve)


if __name__ == "__main__":
    main()

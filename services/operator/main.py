"""Runs a Kubernetes namespace's Experiments on a hub. It keeps no state, so it may be killed at any moment."""

from fedcore.bus.jetstream import connect
from fedcore.hub.client import HubClient
from fedcore.hub.config import OperatorSettings
from fedcore.kube.api import experiments_in
from fedcore.kube.operator import Operator

from ..program import Health, run_program


async def serve(settings: OperatorSettings, health: Health) -> None:
    async with experiments_in(settings.namespace, settings.kubeconfig) as experiments, connect(settings.login) as js:
        health.unready_reason = lambda: js.connection.unready_reason() or experiments.unready_reason
        await Operator(experiments, HubClient(js.with_retry_forever(False))).serve()


def main() -> None:
    run_program(__doc__, OperatorSettings.read, serve)


if __name__ == "__main__":
    main()

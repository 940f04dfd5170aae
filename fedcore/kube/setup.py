"""The Jobs of the hub's chart: `python -m fedcore.kube.setup credentials|grow SETTINGS`, with the settings as JSON."""

import argparse
import asyncio
import sys
from pathlib import Path

from fedcore.errors import FedcoreError
from fedcore.kube.api import ApiError, Namespace, api_client
from fedcore.kube.credentials import Credentials, provide
from fedcore.values import Value


class Growth(Value):
    namespace: str
    claims: list[str]
    gigabytes: int


async def grow(wanted: Growth, namespace: Namespace) -> None:
    for claim in wanted.claims:
        try:
            await namespace.resize_claim(claim, f"{wanted.gigabytes}G")
        except ApiError as error:
            raise FedcoreError(
                f"{claim} cannot grow to {wanted.gigabytes} GB. {error}\nIts StorageClass needs allowVolumeExpansion. "
                "If it cannot have that, back the hub up and restore it into a larger installation."
            ) from None


async def run(job: str, settings: str, kubeconfig: Path | None) -> None:
    async with api_client(kubeconfig) as api:
        if job == "grow":
            await grow(growth := Growth.model_validate_json(settings), Namespace(api, growth.namespace))
        else:
            await provide(wanted := Credentials.model_validate_json(settings), Namespace(api, wanted.namespace))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["credentials", "grow"])
    parser.add_argument("settings")
    parser.add_argument("--kubeconfig", type=Path, help="by default, the pod's service account")
    try:
        asyncio.run(run(**vars(parser.parse_args())))
    except FedcoreError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

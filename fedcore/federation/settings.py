"""The programs' settings files. They hold passwords, so only their owner may read them."""

import socket
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from fedcore.bus.settings import GivenLogin, Settings
from fedcore.bus.streams import Storage
from fedcore.federation.host import SiteSettings
from fedcore.spec.sections import Section
from fedcore.values import Value


class Probes(Section):
    host: str = "127.0.0.1"
    port: int = Field(ge=1, le=65535)


class ProgramSettings(Settings):
    probes: Probes | None = None


class CoordinatorSettings(ProgramSettings):
    login: GivenLogin
    # Restarted under the same name, a coordinator takes its runs back at once.
    name: str = Field(default_factory=socket.gethostname)
    storage: Storage = Storage()


class DoorkeeperSettings(ProgramSettings):
    login: GivenLogin  # the hub's
    node: str  # the URL of the node beside it, and no other
    url: str  # by which sites reach the hub
    web_url: str | None = None  # the same, over a WebSocket
    web_authority: str | None = None  # PEM, if that has another certificate than the node's. Empty for the system's.
    accounts: Path  # which the node's configuration includes
    pid_file: Path  # the node's
    replicated_store: Path | None = None  # the "jetstream" folder in the node's store, if it is one of a cluster
    name: str = Field(default_factory=socket.gethostname)


class OperatorSettings(ProgramSettings):
    login: GivenLogin
    namespace: str
    kubeconfig: Path | None = None  # by default, the pod's service account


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
    def _is_not_the_first(cls, given: object) -> object:
        if given == 1:
            raise ValueError('format 1 is no longer read. Write "format": 2, which gives each site the default policy')
        return given

"""The programs' settings files. They hold passwords, so only their owner may read them."""

import json
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from fedcore.bus.connection import Login
from fedcore.bus.streams import Storage
from fedcore.bus.values import Value
from fedcore.errors import InputError
from fedcore.federation.host import SiteSettings
from fedcore.files import write_private


def _from_its_file(login: Any) -> Any:
    try:
        return json.loads(Path(login).read_text()) if isinstance(login, str) else login
    except (OSError, ValueError) as error:  # the path is not quoted: it may be a URL with a password
        raise ValueError(f"the file that it names cannot be read ({getattr(error, 'strerror', 'no JSON')})") from None


GivenLogin = Annotated[Login, BeforeValidator(_from_its_file)]


class Settings(Value):
    format: Literal[1] = 1

    def write(self, path: Path) -> None:
        write_private(path, json.dumps(self.model_dump(), default=str, indent=1))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(json.loads(path.read_text()))
        except ValidationError as error:  # its own text would quote the passwords
            fault = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path} as JSON: {error}.") from None


class Probes(Value):
    host: str = "127.0.0.1"
    port: int = Field(ge=1, le=65535)


class ProgramSettings(Settings):
    probes: Probes | None = None


class CoordinatorSettings(ProgramSettings):
    login: GivenLogin
    name: str = Field(
        default_factory=socket.gethostname
    )  # restarted under it, a coordinator takes its runs back at once
    storage: Storage = Storage()


class DoorkeeperSettings(ProgramSettings):
    login: GivenLogin  # the hub's
    node: str  # the URL of the node beside it, and no other
    url: str  # by which sites reach the hub
    accounts: Path  # which the node's configuration includes
    pid_file: Path  # the node's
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
    sites: list[HostedSite]

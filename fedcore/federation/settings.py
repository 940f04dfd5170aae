"""The programs' settings files. They hold passwords, so only their owner may read them."""

import json
import socket
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from fedcore.bus.connection import Login
from fedcore.bus.streams import Storage
from fedcore.bus.values import Value
from fedcore.errors import InputError
from fedcore.federation.host import SiteSettings
from fedcore.files import write_private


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


class CoordinatorSettings(Settings):
    login: Login
    name: str = Field(
        default_factory=socket.gethostname
    )  # restarted under it, a coordinator takes its runs back at once
    storage: Storage = Storage()


class OperatorSettings(Settings):
    login: Login
    namespace: str
    kubeconfig: Path | None = None  # by default, the pod's service account


class HostedSite(Value):
    login: Login
    site: SiteSettings


class WorkerSettings(Settings):
    sites: list[HostedSite]

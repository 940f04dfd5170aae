"""The base of the programs' JSON settings files. They hold a login, so only their owner may read them."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from fedcore.bus.connection import Login
from fedcore.core.errors import InputError
from fedcore.core.files import write_private
from fedcore.core.values import Value
from fedcore.spec.sections import Section


def _from_its_file(login: Any) -> Any:
    try:
        return json.loads(Path(login).read_text()) if isinstance(login, str) else login
    except (OSError, ValueError) as error:  # the path is not quoted: it may be a URL with a password
        raise ValueError(f"the file that it names cannot be read ({getattr(error, 'strerror', 'no JSON')})") from None


GivenLogin = Annotated[Login, BeforeValidator(_from_its_file)]  # the login itself, or the path of its JSON file


class Settings(Value):
    format: Literal[1] = 1

    def write(self, path: Path) -> None:
        write_private(path, json.dumps(self.model_dump(), default=str, indent=1))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except ValidationError as error:  # its own text would quote the passwords
            fault = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path} as JSON: {error}.") from None


class Probes(Section):
    """Where a program serves its health probes and metrics."""

    host: str = "127.0.0.1"
    port: int = Field(ge=1, le=65535)


class ProgramSettings(Settings):
    probes: Probes | None = None

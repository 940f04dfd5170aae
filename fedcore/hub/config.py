"""The settings of the hub's programs, and the login that a user's --hub names.

The settings files hold passwords, so only their owner may read them.
"""

import socket
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import ConfigDict, Field

from fedcore.bus.connection import Login
from fedcore.bus.settings import GivenLogin, ProgramSettings, Settings
from fedcore.bus.signing import Submitter
from fedcore.bus.streams import Storage
from fedcore.core.errors import InputError
from fedcore.core.webhook import WebhookAddress, from_environment

HUB_SETTINGS = "coordinator.json"
FORMS = (
    "Give the folder of \"fedcore hub run\", a submitter's or a coordinator's file, or nats://USER:PASSWORD@HOST:PORT."
)


class CoordinatorSettings(ProgramSettings):
    login: GivenLogin
    # Restarted under the same name, a coordinator takes its runs back at once.
    name: str = Field(default_factory=socket.gethostname)
    storage: Storage = Storage()
    webhook: WebhookAddress | None = from_environment()


class DoorkeeperSettings(ProgramSettings):
    login: GivenLogin  # the hub's own
    node: str  # the URL of the node beside it, and no other
    url: str  # the URL by which sites reach the hub
    web_url: str | None = None  # the same, over a WebSocket
    web_authority: str | None = None  # its CA in PEM, if not the node's. Empty means the system's CAs.
    accounts: Path  # the file that the node's configuration includes
    pid_file: Path  # of the node
    replicated_store: Path | None = None  # the "jetstream" folder in the node's store, if it is one of a cluster
    name: str = Field(default_factory=socket.gethostname)


class OperatorSettings(ProgramSettings):
    login: GivenLogin
    namespace: str
    kubeconfig: Path | None = None  # by default, the pod's service account


class Access(Settings):
    """The credentials with which a user's command reaches a hub."""

    model_config = ConfigDict(extra="ignore")  # a coordinator's settings have more
    login: GivenLogin
    submitter: Submitter | None = None  # without one, it is the hub's own login


def login_for(hub: str | None) -> Login:
    return access_to(hub).login


def access_to(hub: str | None) -> Access:
    """Parses --hub, which is a folder, a file or a URL. No message quotes a URL, as it holds a password."""
    if not hub:
        raise InputError(f"Say which hub, with --hub or FEDCORE_HUB. {FORMS}")
    if "://" not in hub and "@" not in hub:
        path = Path(hub).expanduser()
        if not (settings := path / HUB_SETTINGS if path.is_dir() else path).is_file():
            raise InputError(f"{hub} is not a hub. {FORMS}")
        return Access.read(settings)
    try:
        servers = [urlsplit(url.strip()) for url in hub.split(",")]
        is_sound = all(url.scheme in ("nats", "tls", "wss") and url.hostname and url.port != 0 for url in servers)
    except ValueError:
        is_sound = False
    if not (is_sound and servers[0].username and servers[0].password):
        raise InputError(f"--hub is not a URL with a user and a password. {FORMS}")
    urls = ",".join(f"{url.scheme}://{url.netloc.rpartition('@')[2]}" for url in servers)
    return Access(login=Login(url=urls, user=unquote(servers[0].username), password=unquote(servers[0].password)))

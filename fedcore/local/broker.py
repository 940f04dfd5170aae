"""The nats-server of `fedcore hub run`: where it listens, its passwords and certificate, and its doorkeeper."""

import re
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

from fedcore.bus.register import BrokerNode, Endpoint
from fedcore.core.errors import InputError
from fedcore.hub.account_sync import Accounts, AccountSync
from fedcore.hub.certificates import certify
from fedcore.local.deployment import BROKER, BrokerConfig, Logins
from fedcore.local.nats_server import check_supported
from fedcore.local.processes import Processes, Program

LOGINS = "logins.json"
LOOPBACK = "127.0.0.1"


class Broker:
    def __init__(self, folder: Path, server: Path, sites: list[str], port: int | None, address: str | None) -> None:
        """With an `address`, every connection uses TLS, and the server must be a supported version."""
        host, outer_port = _host_and_port(address) if address else (LOOPBACK, None)
        if address:
            check_supported(server)
        interface = LOOPBACK if host in (LOOPBACK, "localhost") else "0.0.0.0"
        self.logins = logins = _logins(folder, sites, port or outer_port, interface)
        self.work, self.url = folder.absolute() / "work", logins.hub.url
        self.web: Endpoint | None = None
        self.work.mkdir(mode=0o700, exist_ok=True)
        self._config = BrokerConfig(self.work, server, logins, {})
        self._settings = self._config.settings
        self._settings["host"] = interface
        self._settings["jetstream"]["store_dir"] = str(self._config.store)  # given as a flag, it would stop a reload
        if address:
            certified = certify(folder.absolute() / "tls", [host, LOOPBACK])
            self._settings["tls"] = {"cert_file": str(certified.file), "key_file": str(certified.file), "timeout": 10}
            secure = {"url": f"tls://{LOOPBACK}:{logins.port}", "authority": certified.authority}
            own = {site: login.model_copy(update=secure) for site, login in logins.sites.items()}
            self.logins = Logins(port=logins.port, hub=logins.hub.model_copy(update=secure), sites=own)
            self.url = f"tls://{host}:{outer_port or logins.port}"

    def open_websocket(self, port: int) -> None:
        """Adds a WebSocket listener, with the same certificate."""
        host, tls = self._settings["host"], self._settings["tls"]
        _check_free(host, port, "--websocket", is_taken=port == self.logins.port)
        self._settings["websocket"] = {"host": host, "port": port, "tls": tls, "handshake_timeout": "10s"}
        url = f"wss://{urlsplit(self.url).hostname}{'' if port == 443 else f':{port}'}"
        self.web = Endpoint(url=url, authority=self.logins.hub.authority)

    def program(self) -> Program:
        """Returns the broker's program. It admits no site until its doorkeeper has read which are revoked."""
        return self._config.program()

    def doorkeeper(self, processes: Processes) -> AccountSync:
        def reconfigure(accounts: Accounts) -> None:
            self._config.write(accounts=accounts)
            if running := processes.running.get(BROKER):
                running.send_signal(signal.SIGHUP)

        hub, own = self.logins.hub, self.logins.sites
        node = BrokerNode(name="hub", url=self.url, authority=hub.authority, web=self.web, own_sites=sorted(own))
        return AccountSync(hub, node, own, reconfigure)


def _host_and_port(address: str) -> tuple[str, int | None]:
    try:
        if re.fullmatch(r"[a-zA-Z0-9.-]+(:[1-9][0-9]*)?", address) and (parts := urlsplit(f"//{address}")).hostname:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"--address cannot be {address!r}. Give a name or an IPv4 address, as in hub.example.org:4222.")


def _logins(folder: Path, sites: list[str], port: int | None, interface: str) -> Logins:
    earlier = Logins.read(folder / LOGINS) if (folder / LOGINS).exists() else None
    logins = Logins.fresh([*sites, *(earlier.sites if earlier else [])], port or (earlier.port if earlier else None))
    if earlier and earlier.port == logins.port:
        logins = Logins(port=logins.port, hub=earlier.hub, sites=logins.sites | earlier.sites)
    _check_free(interface, logins.port, "--port")
    logins.write(folder / LOGINS)
    return logins


def _check_free(interface: str, port: int, flag: str, is_taken: bool = False) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            if is_taken:
                raise OSError(0, "it is the broker's own")
            probe.bind((interface, port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Give another {flag}.") from None

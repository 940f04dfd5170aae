"""Why a connection to the hub could not be made, in words that say what to do."""

import socket
import ssl
from urllib.parse import urlsplit

from nats.errors import SecureConnWantedError

from fedcore.core.errors import FedcoreError, InputError


class BlockedError(OSError):
    """The message says what stands between this machine and the hub, and how to mend it."""


class CredentialsError(InputError):
    pass


def diagnosis(error: Exception, url: str) -> FedcoreError:
    host, is_web = urlsplit(url).hostname, url.startswith("wss://")
    if isinstance(error, ssl.SSLCertVerificationError):
        return InputError(
            f"The hub's certificate is not trusted: {error.verify_message.rstrip('.')}. Check the hub's address and "
            "this machine's clock. If a proxy or an Ingress puts its own certificate in, name its authority."
        )
    if isinstance(error, SecureConnWantedError):
        return InputError("The hub offers no TLS, so the password was not sent. Check the hub's address.")
    if "authorization" in str(error).lower():
        return CredentialsError(
            "The hub refused the user name or password. They may have been revoked: ask its keeper for new ones."
        )
    if isinstance(error, BlockedError):
        return FedcoreError(str(error))
    other_way = "set HTTPS_PROXY" if is_web else "use the hub's wss:// address"
    if isinstance(error, socket.gaierror):
        return FedcoreError(f"No hub answers at {url}: the name {host} is unknown here. Correct it, or {other_way}.")
    how = "refuses the connection" if isinstance(error, ConnectionRefusedError) else "cannot be reached"
    return FedcoreError(
        f"No hub answers at {url}: its port {how}. Start it, or check the address. "
        f"If a firewall blocks that port, have it opened, or {other_way}."
    )

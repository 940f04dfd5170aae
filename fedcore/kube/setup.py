"""The Jobs of the hub's chart: `python -m fedcore.kube.setup credentials|grow SETTINGS`, with the settings as JSON.

`credentials` makes the Secrets that Helm itself makes where it has a cluster, for a chart that was rendered without
one. The authority and the password are made once. A certificate is replaced only when its host or the authority
changes. `grow` enlarges the broker's volumes.
"""

import argparse
import asyncio
import json
import secrets
import sys
from ipaddress import IPv4Address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.values import Value
from fedcore.hub.certificates import PEM, issue, new_authority
from fedcore.kube.api import ApiError, Namespace, api_client


class Certificate(Value):
    host: str
    names: list[str]
    addresses: list[str]


class Credentials(Value):
    namespace: str
    release: str
    certificates: dict[str, Certificate]  # by the last part of the Secret's name
    inside: str  # the broker's URL for the hub's pods
    outside: str  # and for the fedcore command


class Growth(Value):
    namespace: str
    claims: list[str]
    gigabytes: int


async def provide(wanted: Credentials, namespace: Namespace) -> None:
    """Makes the Secrets that are missing or out of date."""
    if not (authority := await namespace.secret(name := f"{wanted.release}-authority")):
        await namespace.create_secret(name, authority := _authority_secret())
    for suffix, certificate in wanted.certificates.items():
        earlier = await namespace.secret(name := f"{wanted.release}-{suffix}") or {}
        if (earlier.get("host"), earlier.get("ca.crt")) != (certificate.host, authority["ca.crt"]):
            await namespace.put_secret(name, _signed(certificate, authority), "kubernetes.io/tls")
    login = {"user": "hub", "password": authority["password"], "authority": authority["ca.crt"]}
    files = {
        "login.json": login | {"url": wanted.inside},
        "hub": {"format": 1, "login": login | {"url": wanted.outside}},
    }
    await namespace.put_secret(f"{wanted.release}-login", {name: json.dumps(file) for name, file in files.items()})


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


def _authority_secret() -> dict[str, str]:
    key, certificate = new_authority()
    return {"ca.crt": certificate.public_bytes(PEM).decode(), "ca.key": _pem(key), "password": secrets.token_hex(20)}


def _signed(wanted: Certificate, authority: dict[str, str]) -> dict[str, str]:
    """Issues a certificate. It authenticates clients too, as the broker's nodes show it to each other."""
    signer = serialization.load_pem_private_key(authority["ca.key"].encode(), password=None)
    if not isinstance(signer, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise InputError("The key of the hub's authority is neither RSA nor ECDSA. Restore its Secret from a backup.")
    names = [*map(x509.DNSName, wanted.names), *(x509.IPAddress(IPv4Address(one)) for one in wanted.addresses)]
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    key, certificate = issue(signer, x509.load_pem_x509_certificate(authority["ca.crt"].encode()), names, uses)
    made = {"tls.crt": certificate.public_bytes(PEM).decode(), "tls.key": _pem(key)}
    return made | {"ca.crt": authority["ca.crt"], "host": wanted.host}


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()).decode()


if __name__ == "__main__":
    main()

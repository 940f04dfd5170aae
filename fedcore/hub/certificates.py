"""A hub's private certificate authority, which only its sites need to trust."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fedcore.core.errors import InputError
from fedcore.core.files import write_private

KeyAndCertificate = tuple[ec.EllipticCurvePrivateKey, x509.Certificate]

PEM = serialization.Encoding.PEM
LIFE = timedelta(days=3650)
ISSUER = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedcore hub's authority")])
SUBJECT = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedcore hub")])


class Certified(NamedTuple):
    file: Path  # the server's key and certificate
    authority: str  # PEM


def certify(folder: Path, hosts: list[str]) -> Certified:
    """Issues a new server certificate. The authority is kept in `folder`, so that sites go on trusting it."""
    signer, authority = _authority(folder / "authority.pem")
    _write(folder / "server.pem", *issue(signer, authority, map(_name, hosts), [x509.ExtendedKeyUsageOID.SERVER_AUTH]))
    return Certified(folder / "server.pem", authority.public_bytes(PEM).decode())


def issue(
    signer: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey,
    authority: x509.Certificate,
    names: Iterable[x509.GeneralName],
    uses: list[x509.ObjectIdentifier],
) -> KeyAndCertificate:
    """Returns a new key, and its certificate from the authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    signers_key = authority.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
    return key, (
        _draft(authority.subject, SUBJECT, key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(signers_key), critical=False)
        .sign(signer, hashes.SHA256())
    )


def new_authority() -> KeyAndCertificate:
    """Returns a new key, and its self-signed certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    others = "digital_signature content_commitment key_encipherment data_encipherment key_agreement crl_sign"
    usage = dict.fromkeys([*others.split(), "encipher_only", "decipher_only"], False)
    return key, (
        _draft(ISSUER, ISSUER, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(key_cert_sign=True, **usage), critical=True)
        .sign(key, hashes.SHA256())
    )


def _draft(issuer: x509.Name, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)  # a site's clock may be behind
    draft = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), start, start + LIFE)
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _authority(file: Path) -> KeyAndCertificate:
    if not file.exists():
        _write(file, *new_authority())
    try:
        stored = serialization.load_pem_private_key(file.read_bytes(), password=None)
        if isinstance(stored, ec.EllipticCurvePrivateKey):
            return stored, x509.load_pem_x509_certificate(file.read_bytes())
    except (ValueError, TypeError):
        pass
    raise InputError(f"{file} is damaged. Restore it, or remove it and give every site new credentials.")


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write(file: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_private(file, (secret + certificate.public_bytes(PEM)).decode())

"""The cluster's certificate authority, which every controller holds so that any leader can enrol a worker."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hasched.model.errors import Invalid
from hasched.node.datadir import write_file
from hasched.node.pki import CA_FILE, CA_KEY_FILE, CERT_FILE, KEY_FILE, POOLED, Identity

AUTHORITY_DAYS = 30 * 365
CERTIFICATE_DAYS = 2 * 365
_PEM = serialization.Encoding.PEM
_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


@dataclass(frozen=True)
class Authority:
    """Signs a node's role and name into its certificate, which is all that other nodes know of who it is."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls) -> "Authority":
        key = new_key()
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "hasched cluster CA")])
        builder = _builder(name, name, key.public_key(), AUTHORITY_DAYS, is_authority=True)
        return cls(builder.sign(key, hashes.SHA256()), key)

    @classmethod
    def load(cls, folder: Path) -> "Authority":
        try:
            return cls(x509.load_pem_x509_certificate((folder / CA_FILE).read_bytes()), load_key(folder / CA_KEY_FILE))
        except (OSError, ValueError) as error:
            raise Invalid(f"cannot load the cluster's CA from {folder}: {error}") from None

    def save(self, folder: Path) -> None:
        write_file(folder / CA_KEY_FILE, key_pem(self.key))
        write_file(folder / CA_FILE, self.certificate.public_bytes(_PEM), 0o644)

    def sign(
        self,
        who: Identity,
        key: ec.EllipticCurvePublicKey,
        hosts: Iterable[str] = (),
        days: float = CERTIFICATE_DAYS,
        *,
        pooled: bool = False,
    ) -> bytes:
        """A certificate in PEM. `hosts` are the names and addresses at which clients reach a controller's API."""
        check_node_name(who.name)
        subject = x509.Name(
            [
                *([x509.NameAttribute(NameOID.ORGANIZATION_NAME, POOLED)] if pooled else []),
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, who.role),
                x509.NameAttribute(NameOID.COMMON_NAME, who.name),
            ]
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = _builder(subject, self.certificate.subject, key, days, is_authority=False)
        builder = builder.add_extension(issuer, critical=False)
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        # A worker's certificate is no good for a server, so it can never pose as a controller.
        if who.role == "controller":
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            names = [_host_name(host) for host in dict.fromkeys([*hosts, "localhost", "127.0.0.1", "::1"])]
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)

    def equip(self, folder: Path, who: Identity, hosts: Iterable[str] = (), days: float = CERTIFICATE_DAYS) -> None:
        """Writes a node's certificate. A key that is already there is kept."""
        if not (folder / KEY_FILE).exists():
            write_file(folder / KEY_FILE, key_pem(new_key()))
        if who.role == "controller":
            self.save(folder)
        else:
            write_file(folder / CA_FILE, self.certificate.public_bytes(_PEM), 0o644)
        write_file(folder / CERT_FILE, self.sign(who, load_key(folder / KEY_FILE).public_key(), hosts, days), 0o644)


def check_node_name(name: str) -> None:
    if not _NODE_NAME.fullmatch(name):
        raise Invalid(f"{name!r} cannot name a node; use up to 63 letters, digits, dots, dashes and underscores")


def certificate_hosts(path: Path) -> list[str]:
    names = x509.load_pem_x509_certificate(path.read_bytes()).extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    )
    return [str(name.value) for name in names.value]


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key_file: Path) -> str:
    return load_key(key_file).public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def shared_secret(folder: Path) -> bytes:
    """The same on every controller, and known to no worker. Without the CA's key, it is this process's alone."""
    if not (folder / CA_KEY_FILE).exists():
        return secrets.token_bytes(32)
    number = Authority.load(folder).key.private_numbers().private_value
    return hashlib.sha256(f"hasched watermarks {number}".encode()).digest()


def load_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise Invalid(f"{path} is not an elliptic-curve key")
    return key


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        return x509.DNSName(host.encode("idna").decode())
    except UnicodeError:
        raise Invalid(f"{host[:300]!r} is not a host name: between dots it needs 1 to 63 letters or digits") from None


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: float, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        # A node whose clock is behind must still accept it.
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )

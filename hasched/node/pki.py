"""Who a peer is: TLS contexts, the identity in a certificate, and bearer tokens.

A certificate from the cluster's CA binds a role (its organisational unit) and a name (its common name). Nodes check
those, not host names, so a node may move. Certificates are made in `hasched.authority`.
"""

import hashlib
import hmac
import secrets
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hasched.model.cluster import Role, Token
from hasched.model.errors import Invalid
from hasched.model.proof import token_hash as token_hash
from hasched.model.proof import token_id as token_id

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

CA_FILE, CA_KEY_FILE, CERT_FILE, KEY_FILE = "ca.pem", "ca-key.pem", "cert.pem", "key.pem"
OWN_CERTIFICATE = "node.hasched.invalid"
"""The server name by which a joining host asks an API for the node's own certificate, in place of its `api_cert`."""
POOLED = "host pool"
"""The organisation in the certificate of a pool's host."""
NodeRole = Literal["controller", "worker"]


class Identity(NamedTuple):
    role: NodeRole
    name: str


def identity_of(peercert: Mapping[str, Any] | None) -> Identity | None:
    """From a verified certificate, as `getpeercert()` gives it."""
    subject = {key: value for part in (peercert or {}).get("subject", ()) for key, value in part}
    return _identity(subject.get("organizationalUnitName"), subject.get("commonName"))


def is_pooled(peercert: Mapping[str, Any]) -> bool:
    return any(("organizationName", POOLED) in part for part in peercert.get("subject", ()))


def _identity(role: Any, name: Any) -> Identity | None:
    return Identity(role, name) if role in ("controller", "worker") and name else None


def controller_name(peercert: Mapping[str, Any] | None) -> str | None:
    identity = identity_of(peercert)
    return identity.name if identity and identity.role == "controller" else None


def key_id(certificate_der: bytes) -> str:
    """The SHA-256 of a certificate's public key, which an enrollment pins. It outlives renewals."""
    from cryptography import x509

    return public_key_id(x509.load_der_x509_certificate(certificate_der).public_key())


def public_key_id(key: "CertificatePublicKeyTypes") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def read_certificate(path: Path) -> tuple[Identity | None, float]:
    """Whom the certificate names, and when it expires."""
    from cryptography import x509
    from cryptography.x509.oid import NameOID

    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Invalid(f"cannot read the certificate {path}: {error}") from None
    subject = {attribute.oid: attribute.value for attribute in certificate.subject}
    who = _identity(subject.get(NameOID.ORGANIZATIONAL_UNIT_NAME), subject.get(NameOID.COMMON_NAME))
    return who, certificate.not_valid_after_utc.timestamp()


def server_context(folder: Path) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, folder)
    context.verify_mode = ssl.CERT_REQUIRED
    # No node resumes a session, and making the tickets is a large part of a handshake.
    context.num_tickets = 0
    return context


def client_context(folder: Path) -> ssl.SSLContext:
    """Only controllers' certificates are valid for servers, so whoever passes this handshake is a controller."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, folder)
    context.check_hostname = False
    return context


def load_certificate(context: ssl.SSLContext, folder: Path) -> None:
    """Also takes up a renewed certificate, for the connections that follow."""
    try:
        context.load_verify_locations(folder / CA_FILE)
        context.load_cert_chain(folder / CERT_FILE, folder / KEY_FILE)
    except OSError as error:
        raise Invalid(
            f"cannot load {CA_FILE}, {CERT_FILE} and {KEY_FILE} from {folder}: {error.strerror or error}; "
            "`hasched init` and `hasched join` write them"
        ) from None


def _context(protocol: ssl._SSLMethod, folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    load_certificate(context, folder)
    return context


def trust_proof(secret_hash: str, ca: str) -> str:
    """Shows a joining host that whoever sent this CA certificate knows its token's hash."""
    return hmac.new(secret_hash.encode(), ca.encode("utf-8", "replace"), "sha256").hexdigest()


def new_token(user: str, role: Role, **fields: Any) -> tuple[Token, str]:
    """The record to replicate, and the secret to show once."""
    secret = "hs_" + secrets.token_urlsafe(32)
    digest = token_hash(secret)
    return Token(id=token_id(digest), hash=digest, user=user, role=role, **fields), secret

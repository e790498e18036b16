"""Real members for tests: certificates, loopback ports, SQLite logs and snapshot files."""

import asyncio
import datetime
import socket
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hasched_raft import FileSink, FileSource, RaftNode, TlsNetwork
from hasched_storage.log import SqliteLog


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.pem = self._sign("authority", self.key, is_authority=True).decode()

    def _sign(self, name, key, is_authority=False):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=1),
        ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def contexts(self, name, trusting=None):
        """A server's and a client's."""
        key = ec.generate_private_key(ec.SECP256R1())
        file = self.folder / f"{name}.pem"
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        file.write_bytes(secret + self._sign(name, key))
        contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in contexts:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(file)
            context.load_verify_locations(cadata=(trusting or self).pem)
        return contexts


def common_name(certificate):
    return certificate["subject"][0][0][1]


def free_address(host="127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


class FileMachine:
    """Its state is the concatenation of its entries, and its snapshots travel as files."""

    def __init__(self, folder):
        self.folder = folder
        self.position = (0, 0)
        self.content = bytearray()
        self.exports = 0

    def apply(self, index, term, data):
        self.content += data
        self.position = (index, term)
        return index

    async def export_snapshot(self):
        self.exports += 1
        path = self.folder / f"export-{self.exports}"
        path.write_bytes(self.content)
        return FileSource(path, self.position)

    def receive_snapshot(self):
        return FileSink(self.folder / "incoming")

    async def install_snapshot(self, received, position):
        self.content, self.position = bytearray(received.path.read_bytes()), position


async def start_member(name, folder, addresses, contexts, **options):
    store = SqliteLog.open(folder / "log.db", "test")
    machine = FileMachine(folder)
    network = TlsNetwork(name, "test", addresses[name], addresses, *contexts, common_name, info=name.encode)
    node = RaftNode(name, list(addresses), store, machine, network, **options)
    await node.start()
    return node, store, machine

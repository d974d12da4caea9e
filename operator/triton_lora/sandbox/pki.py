"""Certificates and kubeconfigs, so that other users of this machine cannot reach the sandbox."""

import ipaddress
import json
import ssl
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from triton_lora.api.model import Json
from triton_lora.sandbox.state import SandboxState

_PEM = serialization.Encoding.PEM
_USERS = {
    "admin": "CN=admin,O=system:masters",
    "controller-manager": "CN=system:kube-controller-manager",
    "scheduler": "CN=system:kube-scheduler",
}


def create_pki(
    state: SandboxState, more_users: Mapping[str, str] = {}, more_addresses: Sequence[str] = ()
) -> None:
    folder = state.pki
    folder.mkdir()
    authority, authority_key = x509.Name.from_rfc4514_string("CN=sandbox"), _key(folder, "ca")

    def issue(name: str, subject: str, *extensions: x509.ExtensionType) -> None:
        key = authority_key if name == "ca" else _key(folder, name)
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            authority,
            x509.Name.from_rfc4514_string(subject),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now + timedelta(days=365),
        )
        # From 3.13 on, Python refuses a chain without key identifiers and key usage.
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate = builder.sign(authority_key, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(_PEM))

    signing = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    issue("ca", "CN=sandbox", x509.BasicConstraints(ca=True, path_length=None), signing)
    addresses = map(ipaddress.ip_address, (state.host, *more_addresses))
    host = x509.SubjectAlternativeName(map(x509.IPAddress, addresses))
    both = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    issue("server", "CN=sandbox-server", host, both)
    _key(folder, "service-accounts")
    for name, subject in {**_USERS, **more_users}.items():
        issue(name, subject, both)
        user = {
            "client-certificate": str(folder / f"{name}.crt"),
            "client-key": str(folder / f"{name}.key"),
        }
        write_kubeconfig(state, folder / f"{name}.kubeconfig", user)


def write_kubeconfig(state: SandboxState, path: Path, user: Json) -> None:
    cluster = {"server": state.url("api"), "certificate-authority": str(state.pki / "ca.crt")}
    context = {"cluster": "sandbox", "user": "sandbox", "namespace": "default"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": context}],
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=1))


def server_context(state: SandboxState) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=state.pki / "ca.crt")
    context.load_cert_chain(state.pki / "server.crt", state.pki / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def _key(folder: Path, name: str) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / f"{name}.key").write_bytes(key.private_bytes(_PEM, *plain))
    return key

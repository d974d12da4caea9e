"""Secrets' contents, as cert-manager writes them."""

import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self):
        self._name = x509.Name.from_rfc4514_string(f"CN=authority-{secrets.token_hex(4)}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(True, None))

    def issue(self, name):
        key, subject = ec.generate_private_key(ec.SECP256R1()), f"CN={name}"
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return {
            "ca.crt": self.pem,
            "tls.crt": self._sign(x509.Name.from_rfc4514_string(subject), key, names),
            "tls.key": key.private_bytes(_PEM, *plain),
        }

    def _sign(self, subject, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(_PEM)

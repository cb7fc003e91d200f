"""Sends a secret through Ray, whose own calls are in the clear unless its TLS is set up.

This is HPKE (RFC 9180). It stops those who read the traffic, and not those who can change it: the
public key comes through Ray too.
"""

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class Recipient:
    """Draws a key that never leaves this process."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def unseal(self, sealed: bytes) -> bytes:
        return _SUITE.decrypt(sealed, self._key)


def seal(secret: bytes, public_key: bytes) -> bytes:
    return _SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(public_key))

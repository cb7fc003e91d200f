"""The certificate that encrypts a run's calls: the user's own, or one that is drawn for it."""

import contextlib
import ssl
from datetime import UTC, datetime
from pathlib import Path

from paceline.launchers.ray.cluster import stays_on_loopback
from paceline_core.errors import InputError, fault
from paceline_core.rpc.transport import Tls
from paceline_core.settings.groups import TlsSettings
from paceline_core.settings.resolved import Settings

_HANDSHAKE_TURNS = 3
# A drawn key ends with its run, and nothing else trusts it. Dates would only fail a long run, or a
# node whose clock is wrong.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def tls_for(settings: Settings) -> Tls | None:
    """None if the user gave no certificate, and no call can leave this machine."""
    if own := read_tls(settings.tls):
        return own
    return None if stays_on_loopback(settings.launch) else draw_tls(settings.tls.tls_name)


def draw_tls(name: str) -> Tls:
    """A self-signed certificate, whose key is only ever in memory."""
    from cryptography import x509  # runs on loopback are spared these imports
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )
    key_data = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Tls(certificate, key_data, authority=certificate, name=name)


def read_tls(settings: TlsSettings) -> Tls | None:
    """Reads the TLS files, if the settings name any, and tries them before a role has to."""
    if not (settings.tls_certificate and settings.tls_key):
        return None
    given = {
        "tls_certificate": settings.tls_certificate,
        "tls_key": settings.tls_key,
        "tls_authority": settings.tls_authority or settings.tls_certificate,
    }
    paths = [Path(text).expanduser() for text in given.values()]
    for key, path in zip(given, paths, strict=True):
        if not path.is_file():
            raise InputError(fault(key, given[key], "no such file"))
    try:
        _shake_hands(*paths, name=settings.tls_name)
    except (OSError, ValueError) as error:
        problem = (
            "must be a PEM certificate that matches tls_key, that tls_authority signed, and that "
            f"names {settings.tls_name}, or else set tls_name: {error}"
        )
        raise InputError(fault("tls_certificate", settings.tls_certificate, problem)) from error
    certificate, key_data, authority = (path.read_bytes() for path in paths)
    return Tls(certificate, key_data, authority, settings.tls_name)


def _shake_hands(certificate: Path, key: Path, authority: Path, *, name: str) -> None:
    """A handshake in memory, whose error gives a reason. gRPC's would not."""
    serving, calling = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    serving.load_cert_chain(certificate, key, password="")
    calling.load_verify_locations(authority)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = calling.wrap_bio(back, there, False, name), serving.wrap_bio(there, back, True)
    for end in ends * _HANDSHAKE_TURNS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()

"""Reads the TLS files, and tries them before any role has to."""

import contextlib
import ssl
from pathlib import Path

from paceline_core.access import Tls
from paceline_core.errors import InputError
from paceline_core.settings.faults import fault
from paceline_core.settings.groups import TlsSettings

_HANDSHAKE_TURNS = 3


def read_tls(settings: TlsSettings) -> Tls | None:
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
    """In memory. gRPC would say no more than that it could not connect."""
    serving, calling = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    serving.load_cert_chain(certificate, key, password="")
    calling.load_verify_locations(authority)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = calling.wrap_bio(back, there, False, name), serving.wrap_bio(there, back, True)
    for end in ends * _HANDSHAKE_TURNS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()

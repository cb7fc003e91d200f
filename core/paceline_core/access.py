"""What lets the roles of one run call each other, and nobody else call them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    """One certificate for all servers of a run. The files' contents, as PEM."""

    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes
    name: str  # what the certificate is for; roles listen wherever they are placed


@dataclass(frozen=True)
class Access:
    token: str = field(repr=False)
    tls: Tls | None = None

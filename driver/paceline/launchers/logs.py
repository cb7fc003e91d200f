"""Keeps a role's log from filling the disk."""

import contextlib

from paceline.held import Place

MOST_LOG_BYTES = 16 << 20
DROPPED = b"[Older output was dropped.]\n"


def trim(log: Place) -> None:
    """Past the bound, only the newest half of it stays. In place, since the role appends to it."""
    with contextlib.suppress(OSError):  # a full disk is the driver's to report
        if (size := log.stat().st_size) > MOST_LOG_BYTES:
            with log.open("r+b", buffering=0) as file:
                file.seek(size - MOST_LOG_BYTES // 2)
                newest = file.read(MOST_LOG_BYTES // 2)
                file.seek(0)
                kept = file.write(DROPPED + newest)
                file.seek(size)
                meanwhile = file.read()
                file.truncate(kept)
            with log.open("ab") as appended:
                appended.write(meanwhile[-MOST_LOG_BYTES // 4 :])

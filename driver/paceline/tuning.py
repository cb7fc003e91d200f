"""Settings of a role's whole process that make it faster. Never for the user's own process."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 << 20  # the largest that glibc takes for the latter


def tune_process(with_torch: bool) -> None:
    keep_freed_memory()
    _finish_imports(with_torch)


def _finish_imports(with_torch: bool) -> None:
    """Looking for garbage would take a quarter of their time, and of every full search later."""
    gc.disable()
    try:
        if with_torch:
            import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc would give each batch's memory back to the system, and fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)

"""Settings of a whole process that make a role faster. The user's own process keeps none."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def torch_settings_kept() -> Iterator[None]:
    """Undoes what a learner sets for the process. Its device and denormals are its thread's own."""
    import torch

    matmul = torch.backends.cuda.matmul
    threads, precision = torch.get_num_threads(), matmul.fp32_precision
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if matmul.fp32_precision != precision:
            matmul.allow_tf32 = False  # torch keeps the older flag apart, and wants both to agree
            matmul.fp32_precision = precision

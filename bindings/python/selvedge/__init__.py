"""Stream-ordered, GPU-aware communication for NumPy, CuPy and PyTorch arrays.

>>> import numpy as np, selvedge as sv
>>> halo = sv.Halo(sv.World().endpoint(), [3], ghosts=1, periodic=True)
>>> u = np.array([0, 1, 2, 3, 0])
>>> halo.exchange(u)
>>> u
array([3, 1, 2, 3, 1])
"""

import atexit
import os
import sys

from . import _native
from ._native import (
    HAS_MPI,
    CudaError,
    Endpoint,
    Error,
    FailedError,
    Halo,
    InternalError,
    InvalidError,
    Layout,
    LimitError,
    MeshHalo,
    MismatchError,
    MpiError,
    NoDeviceError,
    NoRouteError,
    Operator,
    OutOfBoundsError,
    OutOfMemoryError,
    OverlapError,
    PanickedError,
    PeerGoneError,
    Plan,
    Request,
    SettingError,
    SizeOverflowError,
    Status,
    SystemCallError,
    Topology,
    TruncatedError,
    UndeliveredError,
    UnsupportedError,
    WaitInterruptedError,
    WaitTimeoutError,
    World,
    __version__,
    balanced_dims,
    wait_all,
    wait_any,
)

__all__ = [
    "HAS_MPI",
    "CudaError",
    "Endpoint",
    "Error",
    "FailedError",
    "Halo",
    "InternalError",
    "InvalidError",
    "Layout",
    "LimitError",
    "MeshHalo",
    "MismatchError",
    "MpiError",
    "NoDeviceError",
    "NoRouteError",
    "Operator",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "OverlapError",
    "PanickedError",
    "PeerGoneError",
    "Plan",
    "Request",
    "SettingError",
    "SizeOverflowError",
    "Status",
    "SystemCallError",
    "Topology",
    "TruncatedError",
    "UndeliveredError",
    "UnsupportedError",
    "WaitInterruptedError",
    "WaitTimeoutError",
    "World",
    "__version__",
    "balanced_dims",
    "wait_all",
    "wait_any",
]


@atexit.register
def _close_worlds() -> None:
    """Waits for the other processes, unless the job may be about to be aborted."""
    if "mpi4py.MPI" in sys.modules and not _native.has_started_mpi():
        # Only `python -m mpi4py` knows whether it will abort. If it finalises MPI instead, the wait happens there.
        _native.close_all(waits="mpi4py.run" not in sys.modules)
    else:
        _native.close_all(waits=not hasattr(sys, "last_value"))


os.register_at_fork(after_in_child=_native.forget_all)

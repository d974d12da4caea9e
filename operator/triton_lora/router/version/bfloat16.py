"""A BF16 tensor for Triton. NumPy has no such type, so the way in is DLPack."""

import ctypes
from typing import Any

import triton_python_backend_utils as triton
from numpy.typing import NDArray

_CPU, _BFLOAT = 1, 4
_CAPSULE_NAME = b"dltensor"
_LIBC = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _LIBC))
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class _ManagedTensor(ctypes.Structure):
    """DLManagedTensor, followed by the three sizes that it points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 3),
    )


def bfloat16_tensor(name: str, values: NDArray[Any]) -> Any:
    """Wraps `values` without a copy, so they must be kept until the request has been sent."""
    address = _calloc(1, ctypes.sizeof(_ManagedTensor))
    managed = _ManagedTensor.from_address(address)
    managed.data, managed.device_type = values.ctypes.data, _CPU
    managed.code, managed.bits, managed.lanes = _BFLOAT, 16, 1
    managed.ndim, managed.sizes = values.ndim, values.shape
    managed.shape = address + _ManagedTensor.sizes.offset
    # NumPy's own deleter needs the interpreter's lock, and Triton would hang in it.
    managed.deleter = ctypes.cast(_LIBC.free, ctypes.c_void_p)
    return triton.Tensor.from_dlpack(name, _new_capsule(address, _CAPSULE_NAME, None))

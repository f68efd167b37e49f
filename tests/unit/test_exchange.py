"""DLPack and the array interface, as far as they need no GPU."""

import gc
import types
import weakref

import numpy as np
import pytest
import torch

import cutlass_ops as ops
from cutlass_ops.frameworks import dlpack
from cutlass_ops.runtime import driver

TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", TYPES.split())
def test_torch_reads_our_capsules_and_we_read_its(name):
    tensor = torch.arange(24).view(4, 6).to(getattr(torch, name))[1:, ::2].T
    raw = ops.from_pointer(tensor.data_ptr(), tensor.shape, name, tensor.stride())
    imported = torch.from_dlpack(dlpack.capsule_of(raw, raw.__cuda_array_interface__, raw.dtype, (1, 0)))
    assert imported.dtype == tensor.dtype and torch.equal(imported.float(), tensor.float())
    assert dlpack.read(tensor, 1) == (tensor.data_ptr(), name, (3, 3), (2, 6), None, False)
    assert dlpack.read(raw, 1) == (tensor.data_ptr(), name, (3, 3), (2, 6), 0, False)


def test_a_capsule_keeps_its_array_alive_until_it_is_dropped():
    raw = ops.from_pointer(1 << 40, (4,), "f16")
    capsule, reference = raw.__dlpack__(), weakref.ref(raw)
    del raw
    gc.collect()
    assert reference() is not None
    del capsule
    assert reference() is None


def test_a_reference_is_computed_from_another_librarys_array():
    array = np.arange(12, dtype=np.float32).reshape(3, 4)[:, ::2]
    np.testing.assert_array_equal(ops.Elementwise(lambda x: x * 2).reference(Producer(array)), array * 2)


class ReadOnly:
    """NumPy's capsule with its flag, said to be on a GPU."""

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream=None, **options):
        tensor, _ = dlpack._opened(capsule := np.broadcast_to(np.ones(8, "f2"), (8,)).__dlpack__(**options))
        tensor.device_type = dlpack.CUDA
        return capsule


INTERFACE = {"shape": (8,), "typestr": "<f2", "data": (2 << 40, True), "version": 3}


@pytest.mark.parametrize("out", [ReadOnly(), types.SimpleNamespace(__cuda_array_interface__=INTERFACE)], ids=["a", "b"])
def test_a_read_only_output_is_refused(out, monkeypatch):
    monkeypatch.setattr(driver, "device_of", lambda address: 0)
    with pytest.raises(ops.OperandError, match="out is a read-only"):
        ops.Elementwise(lambda x: x * 2).run(ops.from_pointer(1 << 40, (8,), "f16"), out=out)

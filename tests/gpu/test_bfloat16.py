import ctypes

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from chankit.gpu import get_device
from tests.gpu.test_exchange import Foreign
from tests.support import run_python

EVERY_VALUE = np.arange(1 << 16, dtype="uint16").reshape(256, 256).view(bfloat16)


class Old(Foreign):
    """A producer from before DLPack had versions."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


def assert_same_bits(actual, expected):
    assert actual.dtype == bfloat16
    assert_array_equal(actual.view("uint16"), expected.view("uint16"), strict=True)


def test_every_value_survives_copies(device):
    assert_same_bits(device.upload(EVERY_VALUE.T).copy()[3:].to_host(), EVERY_VALUE.T[3:])
    swapped = EVERY_VALUE.view("uint16").byteswap().view(EVERY_VALUE.dtype.newbyteorder())
    assert_same_bits(device.upload(swapped).to_host(), EVERY_VALUE)


@pytest.mark.parametrize("producer", [Foreign, Old])
def test_it_crosses_dlpack_both_ways_without_a_copy(device, producer):
    x = device.upload(EVERY_VALUE)[1:]
    again = device.asarray(producer(x))
    assert again._view.address == x._view.address
    assert_same_bits(again.to_host(), EVERY_VALUE[1:])
    assert device.asarray(producer(device.zeros(2, "uint16"))).dtype == "uint16"


def test_a_foreign_array_on_the_host_is_uploaded_or_pinned(device):
    foreign = Foreign(get_device("cpu").upload(EVERY_VALUE))
    assert_same_bits(device.asarray(foreign).to_host(), EVERY_VALUE)
    assert_same_bits(device.upload_batch(foreign).to_host(), EVERY_VALUE)
    assert_same_bits(device.pin_batch(foreign), EVERY_VALUE)


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dl_device": (1, 0)}])
def test_a_consumer_is_told_dlpacks_own_code_for_it(device, options):
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = device.zeros(2, bfloat16).__dlpack__(**options)
    address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert list(ctypes.string_at(address + 20, 2)) == [4, 16]  # kDLBfloat, and the bits


def test_ml_dtypes_is_loaded_by_the_first_use_of_the_name():
    process = run_python("""
        import sys
        from chankit.gpu import get_device
        print("ml_dtypes" in sys.modules, get_device("cpu").zeros(1, "bfloat16").dtype)
    """)
    assert process.stdout == "False bfloat16\n", process.stderr

"""Channels that Numba code uses without the GIL."""

from chankit.native.channel import NativeChannel, NativeReceiver, NativeSender
from chankit.native.compiled_select import select

__all__ = ["NativeChannel", "NativeReceiver", "NativeSender", "select"]

"""Gives MLX's CPU back end a GPU's habits, in every Python that has this folder on its path. For x86-64 Linux.

MLX then reports a CUDA device. While that is the default device, subnormals are read and written as zero, the order of
a linear layer's sums depends on the number of rows, and a view of float64 is refused. None of this is a GPU's result.
"""

import ctypes
import importlib.abc
import importlib.util
import sys
from contextlib import contextmanager

FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO = 0x8040
MXCSR = 7  # its place among the 32-bit words of glibc's fenv_t
MATRIX_KERNEL_ROWS = 8  # with fewer rows, a GPU takes its vector kernels
on_gpu = False


def flushing_stream(mx):
    """A stream's thread inherits the floating-point mode of the thread that starts it."""
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    flushing = type(usual)(*usual)
    flushing[MXCSR] |= FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO
    mx.eval(mx.ones(2) + 1)  # so that the CPU's own thread starts before
    libm.fesetenv(flushing)
    stream = mx.new_stream(mx.cpu)
    mx.eval(mx.add(mx.ones(2), 1, stream=stream))
    libm.fesetenv(usual)
    return stream


def patch_core(mx):
    streams = {False: mx.default_stream(mx.cpu), True: flushing_stream(mx)}
    real_stream, real_view = mx.stream, mx.array.view

    def set_default_device(device):
        global on_gpu
        on_gpu = device == mx.gpu
        mx.set_default_stream(streams[on_gpu])

    @contextmanager
    def on_device(device):
        before = on_gpu
        set_default_device(device)
        try:
            yield
        finally:
            set_default_device(mx.gpu if before else mx.cpu)

    def view(array, dtype, stream=None):
        if on_gpu and stream is None and mx.float64 in (array.dtype, dtype):
            raise ValueError("float64 is not supported on the GPU")
        return real_view(array, dtype, stream=stream)

    mx.set_default_device, mx.array.view, mx.cuda.is_available = set_default_device, view, lambda: True
    mx.stream = lambda where: on_device(where) if isinstance(where, mx.DeviceType) else real_stream(where)
    set_default_device(mx.gpu)


def patch_layers(nn):
    real_call = nn.Linear.__call__

    def call(layer, x):
        rows, width = x.size // x.shape[-1], x.shape[-1]
        if not on_gpu or rows >= MATRIX_KERNEL_ROWS:
            return real_call(layer, x)
        cut = width * rows // (rows + 1)
        total = x[..., :cut] @ layer["weight"][:, :cut].T + x[..., cut:] @ layer["weight"][:, cut:].T
        return total + layer["bias"] if "bias" in layer else total

    nn.Linear.__call__ = call


PATCHES = {"mlx.core": patch_core, "mlx.nn": patch_layers}


class PatchOnImport(importlib.abc.MetaPathFinder):
    """Some tests check that a command imports no MLX, so nothing here may."""

    def find_spec(self, name, path, target=None):
        if (patch := PATCHES.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        PATCHES[name], execute = patch, spec.loader.exec_module

        def exec_module(module):
            execute(module)
            patch(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PatchOnImport())
for loaded in filter(sys.modules.__contains__, PATCHES):  # pytest may have imported them with a conftest.py
    PATCHES[loaded](sys.modules[loaded])

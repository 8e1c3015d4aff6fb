"""Where the Triton kernels run in tests: on a GPU if there is one, or else in the interpreter."""

import dataclasses
import functools
import os
import sys

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from kvbaton.kernels.cuda.backend import CudaBackend
from kvbaton.kernels.cuda.device import Device
from kvbaton.kernels.ops import HostCall

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class HostDevice(Device):
    """Work happens at once. A replay repeats the launches as recorded, with the same pointers."""

    name, architecture, processors, shared_bytes = "interpreter", 80, 4, 163 << 10
    place = torch.device("cpu")

    def __init__(self):
        self.recording = None
        self.replays = 0

    def activate(self):
        pass

    synchronize = activate

    def launch(self, kernel, grid, **arguments):
        self.queue(functools.partial(super().launch, kernel, grid, **arguments))

    def queue(self, launch):
        if self.recording is not None:
            self.recording.append(launch)
        else:
            with np.errstate(all="ignore"):
                launch()

    def upload(self, values, out):
        assert self.recording is None
        out[: len(values)] = torch.from_numpy(values)

    def download(self, values):
        return values.clone().numpy

    def record(self, work):
        self.recording = launches = []
        work()
        self.recording = None

        def replay():
            self.replays += 1
            with np.errstate(all="ignore"):
                for launch in launches:
                    launch()

        return replay


class HostBackend(CudaBackend):
    def lower(self, ops):
        """A real graph records torch's operations and collectives too."""
        return super().lower([self._queued(op) if isinstance(op, HostCall) else op for op in ops])

    def _queued(self, call):
        def action(rows):
            self._device.queue(functools.partial(call.action, rows))

        return dataclasses.replace(call, action=action)


@functools.cache
def mend_interpreter():
    """It has no bfloat16 arithmetic, and its products' order of summation varies with the shape."""
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def widen(handle):
        if handle.dtype.scalar == tl.bfloat16:
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        return handle.data

    def cast_impl(self, source, kind):
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(widen(source), tl.float32)
        if kind.scalar != tl.bfloat16:
            return cast(self, source, kind)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def create_dot(self, a, b, total, *_):  # as a tensor core: 16 exact products, then a rounding
        a, b, total = widen(a).astype(np.float64), widen(b).astype(np.float64), total.data
        for k in range(0, len(b), 16):
            total = (total + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    splat = builder.create_splat

    def create_splat(self, kind, x):  # a comparison of scalars is typed as an integer
        return splat(
            self, kind, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x
        )

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):  # numpy 2.4 refuses int() of an array of one
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch_language, patched = interpreter._patch_lang, {}

    def patch_once(function):  # patching again at each helper's call is most of its time
        if isinstance(sys._getframe(1).f_locals["self"], interpreter.GridExecutor):
            patched.clear()
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter._patch_lang = patch_once
    shared = interpreter.interpreter_builder  # its checks for overflow cost time and never fire
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=False)
    builder.cast_impl, builder.create_dot, builder.create_splat = (
        cast_impl,
        create_dot,
        create_splat,
    )
    interpreter._patch_lang_tensor = patch_index


def new_device():
    if not INTERPRETED:
        return Device(0)
    mend_interpreter()
    return HostDevice()


def new_backend(**options):
    return (HostBackend if INTERPRETED else CudaBackend)(new_device(), **options)


def on(backend, tensor, dtype=None):
    """A copy, in the back end's memory."""
    return backend.zeros(tensor.shape, dtype or tensor.dtype).copy_(tensor)

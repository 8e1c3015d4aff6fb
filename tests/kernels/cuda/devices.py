"""Where the Triton kernels run in tests: on a GPU if there is one, or else in the interpreter."""

import dataclasses
import functools
import os
from types import SimpleNamespace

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

    name, processors, shared_bytes = "interpreter", 4, 163 << 10
    place = torch.device("cpu")
    has_pdl = False

    def __init__(self, architecture=80):
        self.architecture = architecture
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


def run_ptx(ptx, a, b, c):
    """Computes the instructions that the kernels spell out, on arrays of uint32."""
    if ptx == "lop3.b32 $0, $1, $2, $3, 0xEA;":  # the table is that of the inputs 0xF0, 0xCC, 0xAA
        return a & b | c
    dtype = {
        "fma.rn.f16x2 $0, $1, $2, $3;": torch.float16,
        "fma.rn.bf16x2 $0, $1, $2, $3;": torch.bfloat16,
    }[ptx]
    a, b, c = (torch.from_numpy(words.copy()).view(dtype).double() for words in (a, b, c))
    return (a * b + c).to(dtype).view(torch.uint32).numpy()


def fp8_dot(a, b, total):
    """As Hopper: 32 products and the sum so far are cut to 14 bits of the largest, and added."""
    for k in range(0, len(b), 32):
        terms = np.concatenate([a.T[k : k + 32, :, None] * b[k : k + 32, None], total[None]])
        last_place = np.ldexp(1.0, np.frexp(np.abs(terms).max(0))[1] - 14)
        total = np.trunc(terms / last_place).sum(0) * last_place
    return total.astype(np.float32)


@functools.cache
def mend_interpreter():
    """It has no bfloat16 arithmetic and no PTX, and it rounds to E4M3 wrongly.

    Also, its products' order of summation varies with the shape.
    """
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def widen(handle):
        if handle.dtype.scalar == tl.bfloat16:
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        if handle.dtype.scalar == tl.float8e4nv:
            return torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy()
        return handle.data

    def create_fp_to_fp(self, source, kind, rounding):
        if kind.scalar != tl.float8e4nv:
            return cast_impl(self, interpreter.TensorHandle(widen(source), tl.float32), kind)
        codes = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)

    def create_inline_asm(self, ptx, constraints, operands, *_):
        words = run_ptx(ptx, *(operand.data for operand in operands))
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(words, tl.uint32))

    def cast_impl(self, source, kind):
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(widen(source), tl.float32)
        if kind.scalar != tl.bfloat16:
            return cast(self, source, kind)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def create_dot(self, a, b, total, *_):  # as a tensor core: 16 exact products, then a rounding
        is_fp8 = a.dtype.scalar == tl.float8e4nv
        a, b, total = widen(a).astype(np.float64), widen(b).astype(np.float64), total.data
        if is_fp8:
            return interpreter.TensorHandle(fp8_dot(a, b, total), tl.float32)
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

    builder.cast_impl, builder.create_dot, builder.create_splat = (
        cast_impl,
        create_dot,
        create_splat,
    )
    builder.create_fp_to_fp, builder.create_inline_asm = create_fp_to_fp, create_inline_asm
    interpreter._patch_lang_tensor = patch_index


@functools.cache
def speed_up_interpreter():
    """It spends most of its time on bookkeeping that gives the same answer again and again."""
    shared = interpreter.interpreter_builder  # its checks for overflow never fire
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=False)

    patch_language, patched = interpreter._patch_lang, set()

    def patch_for_good(function):  # and not for each launch and each call of a helper
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    init_block, blocks = tl.block_type.__init__, {}

    def init_known_block(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    init_tensor, tensors = tl.tensor.__init__, {}

    def init_known_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = tensors[type.name] | {"handle": handle}

    numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}

    def known_numpy_dtype(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = numpy_dtype(kind)
        return numpy_dtypes[kind.name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_for_good, known_numpy_dtype
    tl.block_type.__init__, tl.tensor.__init__ = init_known_block, init_known_tensor


def new_device(architecture=80):
    """The interpreter poses as a card of that architecture. A real card is what it is."""
    if not INTERPRETED:
        return Device(0)
    mend_interpreter()
    speed_up_interpreter()
    return HostDevice(architecture)


def new_backend(architecture=80, **options):
    return (HostBackend if INTERPRETED else CudaBackend)(new_device(architecture), **options)


def on(backend, tensor, dtype=None):
    """A copy, in the back end's memory."""
    return backend.zeros(tensor.shape, dtype or tensor.dtype).copy_(tensor)

"""A CPU in a GPU's place: kernels run in Triton's interpreter, and a graph is a list of recorded calls.

As with a real graph, a replay runs none of the model's Python and touches only the tensors of the capture.
"""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tests.support import ptx, quick_interpreter
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models import gpu
from tokenwire_server.runners.cpu import runner as native
from tokenwire_server.runners.torch.kernels import attention, launching
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.parallel import collectives
from tokenwire_server.startup import capacity

FREE_BYTES = 2**28
_own_conversion = interpreter._convert_float
_READ_BY_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}


def _repeat(operator, args, kwargs, result):
    for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
        if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
            kept.copy_(new)


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in _READ_BY_THE_HOST:
            raise RuntimeError(f"{name} waits for the device")
        result = operator(*args, **(kwargs or {}))
        if "empty" in name and result.is_floating_point():  # a graph's memory is shared with the others'
            self.calls.append(partial(result.fill_, torch.nan))
        else:
            self.calls.append(partial(_repeat, operator, args, kwargs or {}, result))
        return result


class GraphRecorder:
    def __init__(self, device):
        pass

    def record(self, work):
        recording, launch, collective = _Recording(), launching.launch, collectives.launch

        def note_launch(*arguments, **constants):
            recording.calls.append(partial(launch, *arguments, **constants))

        def note_collective(*arguments):
            recording.calls.append(partial(collective, *arguments))

        no_upload = mock.patch.object(gpu, "upload", side_effect=RuntimeError("a capture cannot upload"))
        with (
            mock.patch.object(launching, "launch", note_launch),
            mock.patch.object(collectives, "launch", note_collective),
            no_upload,
            recording,
        ):
            work()

        def replay():
            with _disable_current_modes():
                for call in recording.calls:
                    call()

        return replay


def _not_on_a_cpu(spec, devices):
    raise UnsupportedError("the model is not on a CPU")


def _inline_asm(builder, text, constraints, values, types, is_pure, pack):
    """The PTX takes `pack` neighbouring elements of each operand. A result may fill two registers."""
    shape, kinds = values[0].data.shape if values else (1,), [kind.scalar for kind in types]
    operands = [np.ascontiguousarray(value.data).view(f"u{value.data.itemsize * pack}") for value in values]
    registers = ptx.run(text, constraints, operands)
    results = [np.stack(own, axis=-1) for own in np.split(np.array(registers), len(kinds))]
    handles = [
        interpreter.TensorHandle(bits.view(interpreter._get_np_dtype(kind)).reshape(shape), kind)
        for bits, kind in zip(results, kinds, strict=True)
    ]
    return SimpleNamespace(get_result=handles.__getitem__)


def _convert_float(data, source, target, rounding):
    """The interpreter's own rounding to FP8 loses the carry into the exponent, so torch does those casts."""
    if not (source.is_fp8() or target.is_fp8()):
        return _own_conversion(data, source, target, rounding)
    with _disable_current_modes():
        values = torch.tensor(data)
        if source.is_fp8():
            return values.view(torch.float8_e4m3fn).float().numpy().astype(interpreter._get_np_dtype(target))
        return values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _dot_in_steps(builder, a, b, total, *_):
    def widened(operand):
        if operand.dtype.is_fp8():
            return _convert_float(operand.data, operand.dtype, tl.float16, None).astype(np.float64)
        data = ptx.from_bfloat16(operand.data) if operand.dtype == tl.bfloat16 else operand.data
        return data.astype(np.float64)

    left, right, result = widened(a), widened(b), total.data
    for at in range(0, len(right), 16):
        result = (result + left[:, at : at + 16] @ right[at : at + 16]).astype(np.float32)
    return interpreter.TensorHandle(result, total.dtype.scalar)


def multiply_like_tensor_cores(patch):
    """Have `tl.dot` round its sum after each 16 inputs, and take bfloat16. numpy's order varies."""
    patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot_in_steps)


def simulate(patch):
    quick_interpreter.quicken(patch)
    patch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", _inline_asm)
    patch.setattr(interpreter, "_convert_float", _convert_float)
    # It runs programs one by one.
    patch.setattr(attention, "_PROGRAMS", 1)
    patch.setattr(attention, "_MERGED_AT_ONCE", tl.constexpr(1))
    patch.setattr(lora, "_PROGRAMS", 1)
    patch.setattr(capacity, "_STEP_TOKENS_GPU", 48)
    patch.setattr(capacity, "_RUNNING_GPU", 8)
    patch.setattr(gpu, "is_gpu", lambda device: True)
    patch.setattr(gpu, "free_bytes", lambda device: FREE_BYTES)
    patch.setattr(gpu, "GraphRecorder", GraphRecorder)
    patch.setattr(torch.cuda, "synchronize", lambda device: None)
    patch.setattr(native, "check_supported", _not_on_a_cpu)

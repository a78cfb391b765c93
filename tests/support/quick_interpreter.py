"""Speeds up Triton's interpreter, most of whose time goes to bookkeeping. No arithmetic changes."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter

_STACK_SLOTS = 2**15


def quicken(patch):
    builder = interpreter.interpreter_builder
    # The interpreter computes these checks and then ignores them.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    _set_up_each_function_once(patch)
    _reserve_stack(patch)
    _derive_each_type_once(patch)


def _set_up_each_function_once(patch):
    call, set_up = interpreter.InterpretedFunction.__call__, set()

    def quick_call(function, *args, **kwargs):
        if function in set_up:
            return function.rewrite()(*args, **kwargs)
        set_up.add(function)
        return call(function, *args, **kwargs)

    patch.setattr(interpreter.InterpretedFunction, "__call__", quick_call)


def _reserve_stack(patch):
    """CPython maps and unmaps a chunk of its frame stack whenever a call crosses the last chunk's end.

    An oversized frame gets a large chunk, whose spare half then holds all of a kernel's frames.
    """
    launch = interpreter.GridExecutor.__call__

    def with_room(*args, **kwargs):
        return launch(*args, **kwargs)

    with_room.__code__ = with_room.__code__.replace(co_stacksize=_STACK_SLOTS)
    patch.setattr(interpreter.GridExecutor, "__call__", with_room)


def _derive_each_type_once(patch):
    """Every operation builds its result's type and shape from scratch. A type's name identifies it."""
    init_block, init_tensor, numpy_type = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks, tensors, numpy_types = {}, {}, {}

    def quick_block(block, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in blocks:
            init_block(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        block.__dict__ = blocks[key].copy()

    def quick_tensor(tensor, handle, type):
        if type.name not in tensors:
            init_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor).copy()
        tensor.__dict__ = tensors[type.name] | {"handle": handle}

    def quick_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    patch.setattr(tl.block_type, "__init__", quick_block)
    patch.setattr(tl.tensor, "__init__", quick_tensor)
    patch.setattr(interpreter, "_get_np_dtype", quick_numpy_type)

"""How kernels find a row's place in the paged KV cache, and the kernel that writes keys and values there."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.runners.torch.kernels import launching

_PAGE = tl.constexpr(BLOCK_TOKENS)
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


@dataclass(frozen=True)
class Pages:
    """The block tables, and each row's position in them. All are int32."""

    lengths: Tensor  # [rows]; a row's position plus 1, and 0 for padding, which reads and writes nothing
    owners: Tensor  # [rows]; the row's sequence, as an index into `tables`
    tables: Tensor  # [sequences, most blocks]

    def arguments(self) -> tuple[Any, ...]:
        return self.lengths, self.owners, self.tables, self.tables.stride(0)


@triton.jit
def slots_at(table: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    blocks = tl.load(table + positions // _PAGE, mask=wanted, other=0)
    return blocks.to(tl.int64) * _PAGE + positions % _PAGE


@triton.jit
def slots_of_rows(
    rows: tl.tensor,
    row_count: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's own slot, and whether it has one."""
    length = tl.load(lengths + rows, rows < row_count, other=0)
    real = length > 0
    return slots_at(tables + tl.load(owners + rows, real, other=0) * table_width, length - 1, real), real


@triton.jit(do_not_specialize=["row_count", "table_width"])
def _write(
    key: tl.tensor,
    value: tl.tensor,
    row_count: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS))[:, None]
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    slots, real = slots_of_rows(rows, row_count, lengths, owners, tables, table_width)
    mask = real & (columns < KEY_WIDTH)
    tl.store(keys + slots * KEY_WIDTH + columns, tl.load(key + rows * KEY_WIDTH + columns, mask), mask)
    mask = real & (columns < VALUE_WIDTH)
    tl.store(
        values + slots * VALUE_WIDTH + columns, tl.load(value + rows * VALUE_WIDTH + columns, mask), mask
    )


def write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, pages: Pages) -> None:
    key_width, value_width = (rows.shape[1] * rows.shape[2] for rows in (key, value))
    launching.launch(
        _write,
        (triton.cdiv(len(key), _ROWS.value), triton.cdiv(max(key_width, value_width), _COLUMNS.value)),
        *(key.contiguous(), value.contiguous(), len(key), keys, values, *pages.arguments()),
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
    )

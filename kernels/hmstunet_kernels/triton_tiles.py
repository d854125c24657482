"""Triton helpers for tiles of a dense matrix [height, WIDTH], such as a map's pixels by its
channels."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """Which rows and columns. They broadcast against each other."""

    rows: tl.tensor
    columns: tl.tensor
    height: tl.tensor
    """The whole matrix's."""


@triton.jit
def tile_at(top, left, height, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = top + tl.arange(0, ROWS)[:, None].to(tl.int64)
    return Tile(rows, left + tl.arange(0, COLUMNS)[None, :], height)


@triton.jit
def load_tile(ptr, tile, WIDTH: tl.constexpr):
    """In the stored dtype, with zeros outside the matrix."""
    inside = (tile.rows < tile.height) & (tile.columns < WIDTH)
    return tl.load(ptr + tile.rows * WIDTH + tile.columns, inside, other=0)


@triton.jit
def load_floats(ptr, tile, WIDTH: tl.constexpr):
    return load_tile(ptr, tile, WIDTH).to(tl.float32)


@triton.jit
def store_tile(ptr, tile, values, WIDTH: tl.constexpr):
    """Unless the pointer is None."""
    if ptr is not None:
        inside = (tile.rows < tile.height) & (tile.columns < WIDTH)
        tl.store(ptr + tile.rows * WIDTH + tile.columns, values, inside)


@triton.jit
def load_vector(ptr, indices, length):
    return tl.load(ptr + indices, indices < length, other=0).to(tl.float32)


@triton.jit
def store_column_sums(ptr, row, columns, values, WIDTH: tl.constexpr):
    """Writes one program's partial sums, which a later kernel adds up. So there are no atomics."""
    tl.store(ptr + row * WIDTH + columns, tl.sum(values, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def add_parts(ptr, parts, columns, WIDTH: tl.constexpr):
    """Some columns of the sum of [parts, WIDTH]."""
    sums = tl.zeros((64, columns.shape[0]), tl.float32)
    for top in range(0, parts, 64):
        sums += load_floats(
            ptr, Tile(top + tl.arange(0, 64)[:, None], columns[None, :], parts), WIDTH
        )
    return tl.sum(sums, 0)


@triton.jit
def product(a, b, total):
    """total + a @ b. Left to itself, Triton would round fp32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")

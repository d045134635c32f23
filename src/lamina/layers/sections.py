"""Rearranges a matrix that holds several projections, so that a rank gets its share of each, side by side."""

import itertools
from collections.abc import Sequence

from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.distributed.sharding import Shard


def sections(matrix: LazyTensor, sizes: Sequence[int]) -> list[LazyTensor]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [matrix.slice_rows(range(start, stop)) for start, stop in edges]


def local_sections(shard: Shard, sizes: Sequence[int], matrix: LazyTensor) -> LazyTensor:
    """For projections that lie one below another."""
    if shard.world_size == 1:
        return matrix
    return concat_rows(*(part.slice_rows(shard.split(part.rows, "channels")) for part in sections(matrix, sizes)))


def sections_by_head(local_heads: range, sizes: Sequence[int], matrix: LazyTensor) -> list[LazyTensor]:
    """For a matrix in which each head in turn has so many rows of each projection."""
    heads = [sections(matrix.slice_rows(range(head, head + 1), sum(sizes)), sizes) for head in local_heads]
    return [concat_rows(*parts) for parts in zip(*heads, strict=True)]

"""Error-compensated rounding of one matrix: GPTQ (Frantar et al., 2022), towards the original model's outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from lamina.checkpoint.lazy import not_finite
from lamina.errors import CheckpointError
from lamina.loader.quantize.grids import Grid
from lamina.quant import QuantizedTensor

DAMPING = 0.1  # Added to the Hessian's diagonal, as a share of its mean. Less would fit the text too closely.
COLUMN_BLOCK = 64  # Errors reach later blocks of columns in one matmul, and their own block one by one.
GRAM_BLOCK = 512


def gram(x: Tensor) -> Tensor:
    """x.T @ x, in about half the time because it is symmetric."""
    columns = x.shape[1]
    product = x.new_empty(columns, columns)
    for start in range(0, columns, GRAM_BLOCK):
        block = slice(start, start + GRAM_BLOCK)
        rows = x[:, block].T @ x[:, start:]
        product[block, start:] = rows
        product[start:, block] = rows.T
    return product


class Hessian:
    """How much a matrix's outputs suffer from errors in its columns, alone and together: x.T @ x of its inputs."""

    def __init__(self, products: Tensor, name: str) -> None:
        """Takes `products` over. `name` is the matrix's."""
        self._name = name
        diagonal = products.diagonal()
        if not diagonal.sum().isfinite():
            raise CheckpointError(f"the inputs of {name} are not finite; repair the weights before it")
        diagonal += DAMPING * diagonal.mean().clamp(min=1e-20)
        # The columns with the largest inputs are rounded first, while most others can still make up for them.
        self._order = diagonal.argsort(descending=True, stable=True)
        backwards = self._order.flip(0)
        # Upper triangular, and factor @ factor.T is the Hessian in that order.
        self._factor = torch.linalg.cholesky(products[backwards][:, backwards]).flip(0, 1)

    @property
    def importance(self) -> Tensor:
        """[columns]: what a squared rounding error costs, once the later columns have made up for it."""
        return self._factor.diagonal().square()[self._order.argsort()]

    def solve(self, rows: Tensor) -> Tensor:
        """rows @ inverse(Hessian)"""
        half = torch.linalg.solve_triangular(self._factor.T, rows[:, self._order], upper=False, left=False)
        return torch.linalg.solve_triangular(self._factor, half, upper=True, left=False)[:, self._order.argsort()]

    def round(self, weight: Tensor, grid: Grid) -> QuantizedTensor:
        """The scales are chosen first, so that the groups stay adjacent columns although these go in another order."""
        if not weight.sum().isfinite():
            raise not_finite([self._name], grid.scheme)
        fitted = grid.fit(weight, self.importance)
        columns = weight.shape[1]
        groups = self._order // (grid.scheme.group_size or columns)
        scales = fitted.scales_and_mins()[0].T.contiguous()
        zeros = torch.zeros_like(scales) if fitted.zeros is None else fitted.zeros.T.float().contiguous()
        shares = self._factor / self._factor.diagonal()  # [i, j]: how much of column i's error column j takes on

        original = weight.T[self._order]  # [columns, rows], as are the next two
        errors = torch.empty_like(original)
        values = torch.empty_like(original)
        for start in range(0, columns, COLUMN_BLOCK):
            stop = min(start + COLUMN_BLOCK, columns)
            wanted = torch.addmm(original[start:stop], shares[:start, start:stop].T, errors[:start])
            for column, group in enumerate(groups[start:stop].tolist(), start):
                target = torch.addmv(wanted[column - start], errors[start:column].T, shares[start:column, column])
                values[column] = grid.nearest(torch.addcdiv(zeros[group], target, scales[group]))
                torch.addcmul(
                    original[column], values[column] - zeros[group], scales[group], value=-1, out=errors[column]
                )
        return replace(fitted, codes=grid.encode(values[self._order.argsort()].T.contiguous()))

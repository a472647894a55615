"""Quantized tables in PyTorch's terms, and the refusal to train them."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from shardwright._errors import ShardwrightError

SCALE_KEY = "weight_scale"
"""Beside a table's `weight` in a state dict: each row's scale and offset."""


def cells_of(element_type: str, columns: tuple[int, int]) -> tuple[int, int]:
    """The cells of a row that hold some of its columns. An int4 cell has two."""
    return (columns[0] // 2, (columns[1] + 1) // 2) if element_type == "int4" else columns


def decode(
    element_type: str, cells: torch.Tensor, scales: torch.Tensor, columns: tuple[int, int]
) -> torch.Tensor:
    """Rows in fp32, from the cells that hold the given columns."""
    if element_type == "int4":
        codes = torch.stack([cells & 15, cells >> 4], dim=-1).flatten(1)
        cells = codes.narrow(1, columns[0] % 2, columns[1] - columns[0])
    return cells.float() * scales[:, :1] + scales[:, 1:]


def check_kind(key: str, given: torch.Tensor, own: torch.dtype) -> None:
    """A cast between codes and weights would give nonsense."""
    if (given.dtype == torch.uint8) != (own == torch.uint8):
        raise ShardwrightError(
            f'"{key}" is {given.dtype}, but the table has {own}: only one of them is quantized. '
            "Load weights first and quantize then, or load codes into a model from quantize()."
        )


class QuantizedTable(nn.Module):
    """A whole int8 or int4 table."""

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, element_type: str, shape: tuple[int, int], device: torch.device) -> None:
        super().__init__()
        self._element_type, (rows, self._columns) = element_type, shape
        width = cells_of(element_type, (0, self._columns))[1]
        self.register_buffer("weight", torch.empty(rows, width, dtype=torch.uint8, device=device))
        self.register_buffer(SCALE_KEY, torch.empty(rows, 2, dtype=torch.float32, device=device))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        cells, scales = self.weight.index_select(0, ids), self.weight_scale.index_select(0, ids)
        return decode(self._element_type, cells, scales, (0, self._columns))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, {self._columns}, {self._element_type}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A cast of the model, such as `half()`, is for its dense part: it would ruin scales."""

        def uncast(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        super()._apply(uncast, recurse)  # type: ignore[no-untyped-call]
        return self


def refuse_training() -> NoReturn:
    raise ShardwrightError(
        "a quantized model cannot be trained. Train the model that quantize() was given, and "
        "quantize it again."
    )


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, rows: list[torch.Tensor]) -> torch.Tensor:
        return rows[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        refuse_training()


def untrainable(rows: torch.Tensor) -> torch.Tensor:
    """The same values, through which a backward pass raises an error that says why."""
    if not torch.is_grad_enabled():
        return rows
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    # In a list, or autograd would make the result a view that cannot be changed in place.
    marked: torch.Tensor = _Untrainable.apply(anchor, [rows.detach()])
    return marked

"""The optimizers in PyTorch's operators: twins of `kernel/update.rs` and `kernel/element.rs`."""

from typing import Any

import torch


def descend(
    rule: dict[str, Any],
    gradient: torch.Tensor,
    norms: torch.Tensor | None,
    weights: torch.Tensor,
    *state: torch.Tensor,
) -> None:
    """Steps some rows in place. `norms` are whole rows' squared norms, if these are not whole."""
    match rule["optimizer"]:
        case "sgd":
            direction = gradient
        case "adagrad":
            direction = gradient / (state[0].add_(gradient.square()).sqrt() + rule["eps"])
        case "rowwise_adagrad":
            norms = gradient.square().sum(1) if norms is None else norms
            state[0].add_(norms.unsqueeze(1) / rule["table_columns"])
            direction = gradient / (state[0].sqrt() + rule["eps"])
        case _:
            (mean, square), (mean_gain, square_gain) = state, rule["moment_gains"]
            mean.lerp_(gradient, mean_gain)
            square.mul_(rule["beta2"]).addcmul_(gradient, gradient, value=square_gain)
            direction = mean / (square.sqrt() / rule["bias_correction"] + rule["eps"])
    weights.sub_(direction * rule["step_size"])


def round_stochastically(values: torch.Tensor, random_bits: torch.Tensor) -> torch.Tensor:
    """One of the two fp16 values around each value, the nearer more often."""
    exponent = ((values.view(torch.int32) >> 23) & 0xFF).clamp(127 - 14, 127 + 15)
    spacing = ((exponent - 10) << 23).view(torch.float32)
    dither = (((random_bits >> 20) & 0xFFF) * 2 - 4095).float() / 8192
    return (values / spacing + dither).round() * spacing

"""What the core knows of an optimizer that is made of others."""

from torch.optim import Optimizer


class CompositeOptimizer(Optimizer):
    _parts: list[Optimizer]


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that own its groups and state."""
    if not isinstance(optimizer, CompositeOptimizer):
        return [optimizer]
    return [inner for part in optimizer._parts for inner in innermost(part)]

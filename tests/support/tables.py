"""Plain descriptions of tables, from which both the sharded model and its reference are built."""

import zlib
from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Optimizer:
    name: str
    options: dict

    def but(self, **options):
        return Optimizer(self.name, self.options | options)


# With a small eps, the adaptive ones would magnify rounding where gradients cancel.
SGD = Optimizer("SGD", {"lr": 0.1})
ADAGRAD = Optimizer("Adagrad", {"lr": 0.05, "eps": 1e-3})
ROW_WISE_ADAGRAD = Optimizer("RowWiseAdagrad", {"lr": 0.05, "eps": 1e-3})
ADAM = Optimizer("Adam", {"lr": 0.01, "eps": 1e-3})
OPTIMIZERS = {optimizer.name: optimizer for optimizer in (SGD, ADAGRAD, ROW_WISE_ADAGRAD, ADAM)}


@dataclass
class Table:
    name: str
    rows: int
    width: int
    optimizer: Optimizer = field(default_factory=lambda: SGD)
    module: str = "bags"  # or "weighted", or "sequences"
    features: tuple = ()
    mean: bool = False
    frozen: bool = False
    half: bool = False
    initial: torch.Tensor | None = None

    def __post_init__(self):
        self.features = self.features or (self.name,)

    @property
    def key(self):
        """The name of its weight in a state dict."""
        holder = "embeddings" if self.module == "sequences" else "embedding_bags"
        return f"{self.module}.{holder}.{self.name}.weight"

    def weight(self):
        """Unless given, multiples of 1/16, which add up exactly and fit in fp16."""
        if self.initial is not None:
            return self.initial.clone()
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        return torch.randint(-8, 9, (self.rows, self.width), generator=generator) / 16


# Every kind of look-up and optimizer, widths on both sides of a vector's, and names out of order.
EVERY_KIND = (
    Table("user", 23, 19, ROW_WISE_ADAGRAD, features=("viewer", "author")),
    Table("tag", 11, 6, ADAM, mean=True),
    Table("bias", 13, 1, SGD, features=("author",)),
    Table("word", 17, 8, ADAGRAD, module="weighted"),
    Table("topic", 5, 3, SGD, module="weighted", mean=True),
    Table("item", 29, 5, ADAM, module="sequences", features=("seen", "bought")),
    Table("brand", 7, 5, ROW_WISE_ADAGRAD, module="sequences"),
)


def altered(tables, **changes):
    return tuple(replace(table, **changes) for table in tables)


def ramp(rows, width):
    """Row i holds i in every column."""
    return torch.arange(float(rows))[:, None].repeat(1, width)

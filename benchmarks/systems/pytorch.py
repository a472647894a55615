"""Plain PyTorch: a call for each table. It is spared joining their outputs."""

import torch
from torch import Tensor, nn

from benchmarks.subject import Step, Subject, Tile
from benchmarks.workload import EPS, LEARNING_RATE, Batch, Traffic


class PyTorch(Subject):
    def build(self) -> None:
        self.bags = {
            table.name: nn.EmbeddingBag.from_pretrained(
                torch.empty(table.rows, table.width),
                freeze=self.setup.work == "forward",
                mode="sum",
                sparse=True,
                include_last_offset=True,
            )
            for table in self.setup.tables
        }
        self.weights: list[Tensor] = [bag.weight for bag in self.bags.values()]
        if self.setup.work != "forward":
            torch.sparse.check_sparse_tensor_invariants.disable()
            self.optimizer = torch.optim.Adagrad(self.weights, LEARNING_RATE["adagrad"], eps=EPS)

    def tiles(self, table: str) -> list[Tile]:
        return [Tile.whole(self.bags[table].weight)]

    def prepare(self, batch: Batch, traffic: Traffic) -> Step:
        offsets = nn.functional.pad(batch.lengths.view(len(self.bags), -1).cumsum(1), (1, 0))
        inputs = list(zip(batch.ids.split(batch.ids_per_table), offsets, strict=True))
        if self.setup.work == "forward":
            return lambda: [
                nn.functional.embedding_bag(ids, weight, ends, mode="sum", include_last_offset=True)
                for weight, (ids, ends) in zip(self.weights, inputs, strict=True)
            ]
        gradients = self.gradient(traffic).split([table.width for table in self.setup.tables], 1)

        def step() -> list[Tensor]:
            self.optimizer.zero_grad()
            pooled = [bag(*each) for bag, each in zip(self.bags.values(), inputs, strict=True)]
            torch.autograd.backward(pooled, gradients)
            self.optimizer.step()
            return pooled

        return step

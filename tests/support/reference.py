"""What Shardwright must compute, in plain PyTorch, in one process. It imports nothing of ours."""

from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F


class PlainTable:
    def __init__(self, table):
        self.table = table
        self.options = dict(table.optimizer.options)
        self.weight = table.weight().requires_grad_(not table.frozen)
        self.steps = 0
        shape, start = self.weight.shape, float(self.options.get("initial_accumulator_value", 0))
        self.state = {
            "SGD": {},
            "Adagrad": {"sum": torch.full(shape, start)},
            "RowWiseAdagrad": {"sum": torch.full(shape[:1], start)},
            "Adam": {"exp_avg": torch.zeros(shape), "exp_avg_sq": torch.zeros(shape)},
        }[table.optimizer.name]

    def look_up(self, bags):
        """Gradients are sparse, which is how `step` knows the touched rows."""
        ids, lengths = bags.ids.long(), bags.lengths.long()
        if self.table.module == "sequences":
            return F.embedding(ids, self.weight, sparse=True)
        pool = partial(F.embedding_bag, ids, self.weight, lengths.cumsum(0) - lengths, sparse=True)
        if self.table.module != "weighted":
            return pool(mode="mean" if self.table.mean else "sum")
        sums = pool(mode="sum", per_sample_weights=bags.weights)
        # PyTorch has no weighted mean.
        return sums / lengths.clamp(min=1)[:, None] if self.table.mean else sums

    def step(self):
        if self.weight.grad is None:
            return
        gradient, self.weight.grad = self.weight.grad.coalesce(), None
        touched = gradient.indices()[0]
        rows = self.weight.data[touched]
        rows.grad = gradient.values()
        state = {name: whole[touched] for name, whole in self.state.items()}
        if self.table.optimizer.name == "RowWiseAdagrad":
            row_wise_adagrad(rows, state["sum"], self.steps, **self.options)
        else:
            optimizer = getattr(torch.optim, self.table.optimizer.name)([rows], **self.options)
            optimizer.state[rows] = state | {"step": torch.tensor(float(self.steps))}
            optimizer.step()
        self.steps += 1
        self.weight.data[touched] = rows
        for name, whole in self.state.items():
            whole[touched] = state[name]


def row_wise_adagrad(
    rows, sums, steps, lr, eps=1e-10, lr_decay=0, weight_decay=0, maximize=False, **_
):
    gradient = (-rows.grad if maximize else rows.grad) + weight_decay * rows
    sums += gradient.square().mean(dim=1)
    rows -= lr / (1 + steps * lr_decay) * gradient / (sums.sqrt()[:, None] + eps)


class PlainCollection(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, batch):
        uses = [(feature, plain) for plain in self.tables for feature in plain.table.features]
        counts = Counter(feature for feature, _ in uses)
        keys = [name if counts[name] == 1 else f"{name}@{plain.table.name}" for name, plain in uses]
        rows = [plain.look_up(batch[feature]) for feature, plain in uses]
        if self.tables[0].table.module != "sequences":
            # One output holds all the tables, so all of them step if any part of it is used.
            pooled = torch.cat(rows, dim=1).split([part.shape[1] for part in rows], dim=1)
            return dict(zip(keys, pooled, strict=True))
        outputs = {}
        for key, values, (feature, _) in zip(keys, rows, uses, strict=True):
            outputs |= {key: values, f"{key}.lengths": batch[feature].lengths.long()}
        return outputs

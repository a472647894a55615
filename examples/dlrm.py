"""A DLRM (Naumov et al., 2019) on generated clicks. It moves its tables in mid-run.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/dlrm.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

ROWS = {"user": 100_000, "item": 200, "hour": 24}
NUMBERS, WIDTH = 4, 16


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [sw.EmbeddingBagConfig(rows, WIDTH, name) for name, rows in ROWS.items()]
        self.tables = sw.EmbeddingBagCollection(tables, device="meta")
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, WIDTH), nn.ReLU())
        self.pairs = torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, offset=1)
        inputs = WIDTH + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, numbers, features):
        bottom = self.bottom(numbers)
        vectors = torch.cat([bottom, self.tables(features).values()], 1).unflatten(1, (-1, WIDTH))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def batch(size=256):
    """One id for each feature. Every third item is clicked."""
    ids = {name: torch.randint(rows, (size,)) for name, rows in ROWS.items()}
    values = torch.cat(list(ids.values()))
    features = sw.KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))
    return torch.rand(size, NUMBERS), features, (ids["item"] % 3 == 0).float()


def main():
    torch.manual_seed(dist.get_rank())
    module = DLRM()
    sw.apply_optimizer_in_backward(sw.RowWiseAdagrad, module.tables.parameters(), {"lr": 0.1})
    model = sw.DistributedModelParallel(module)
    dense = torch.optim.Adam(model.parameters(), lr=0.01)

    losses = []
    for step in range(40):
        if step == 20:
            model.reshard({"user": sw.row_wise(), "hour": sw.data_parallel()})
        numbers, features, clicks = batch()
        loss = nn.functional.binary_cross_entropy_with_logits(model(numbers, features), clicks)
        dense.zero_grad()
        loss.backward()
        dense.step()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}", model.plan, sep="\n")
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()

"""A GRU over each user's history of items. The table moves a slice in each step as it trains.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/sequence.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

ITEMS, GENRES, WIDTH, LONGEST = 200, 5, 16, 6


class NextGenre(nn.Module):
    def __init__(self):
        super().__init__()
        items = sw.EmbeddingConfig(ITEMS, WIDTH, "item", feature_names=["history"])
        self.tables = sw.EmbeddingCollection([items], device="meta")
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.top = nn.Linear(WIDTH, GENRES)

    def forward(self, features):
        history = self.tables(features)["history"]  # A row for each id, in bags.
        states, _ = self.gru(history.to_padded_dense(LONGEST))
        return self.top(states[torch.arange(len(states)), history.lengths() - 1])


def batch(size=128):
    """Histories of unlike lengths. Users stay with the genre of their last item."""
    lengths = torch.randint(1, LONGEST + 1, (size,))
    ids = torch.randint(ITEMS, (int(lengths.sum()),))
    genres = ids[lengths.cumsum(0) - 1] % GENRES
    return sw.KeyedJaggedTensor(["history"], ids, lengths=lengths), genres


def main():
    torch.manual_seed(dist.get_rank())
    module = NextGenre()
    sw.apply_optimizer_in_backward(torch.optim.Adam, module.tables.parameters(), {"lr": 0.05})
    model = sw.DistributedModelParallel(module, plan={"item": sw.table_wise(0)})
    dense = torch.optim.Adam(model.parameters(), lr=0.01)

    move, losses = model.begin_reshard({"item": sw.row_wise()}, bytes_per_step=2000), []
    for _ in range(40):
        features, genres = batch()
        loss = nn.functional.cross_entropy(model(features), genres)
        dense.zero_grad()
        loss.backward()
        dense.step()
        losses.append(loss.item())
    report = move.finish()
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}", report, sep="\n")
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()

"""A model written for plain PyTorch, sharded and resharded with no change to its class.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/plain_pytorch.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

USERS, WORDS = 50, 100


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, 8)
        self.words = nn.EmbeddingBag(WORDS, 8, mode="mean")
        self.top = nn.Linear(16, 1)

    def forward(self, users, words):
        return self.top(torch.cat([self.users(users), self.words(words)], 1)).squeeze(1)


def main():
    torch.manual_seed(dist.get_rank())
    tables = {"optimizer": torch.optim.Adagrad, "learning_rate": 0.3}
    sharders = [sw.EmbeddingSharder(tables), sw.EmbeddingBagSharder(tables)]
    model = sw.DistributedModelParallel(Ratings(), sharders=sharders)
    dense = torch.optim.Adam(model.parameters(), lr=0.03)  # After sharding: only `top` is left.

    losses = []
    for step in range(40):
        if step == 20:
            model.reshard({"users": sw.row_wise(), "words": sw.column_wise()})
        users, words = torch.randint(USERS, (128,)), torch.randint(WORDS, (128, 4))
        loss = nn.functional.mse_loss(model(users, words), users % 5 + 1.0)
        dense.zero_grad()
        loss.backward()
        dense.step()
        losses.append(loss.item())

    Ratings().load_state_dict(model.full_state_dict())  # And back into an ordinary module.
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}", model.plan, sep="\n")
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()

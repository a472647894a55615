"""A user's own module, trained sharded and as it is, on the same batches."""

from copy import deepcopy

import torch

import shardwright as sw
from support.models import shard
from support.twins import assert_close
from support.world import rank, world_size

ADAGRAD = {"optimizer": torch.optim.Adagrad, "learning_rate": 0.1, "eps": 1e-3}


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.1, eps=1e-3)


def layer_sharders(fused_params=ADAGRAD, **options):
    return [
        sw.EmbeddingSharder(fused_params, **options),
        sw.EmbeddingBagSharder(fused_params, **options),
    ]


def loss_of(output):
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    return (output.float().tanh() * weights).sum()


class Lockstep:
    """`arguments(generator)` draws one rank's call. Every rank draws them all."""

    def __init__(self, module, arguments, plan=None, sharders=None, optimizer=adagrad, **options):
        self.plain, self.arguments = deepcopy(module), arguments
        self.model = self.call = shard(
            module, plan, sharders=sharders or layer_sharders(), **options
        )
        self.dense = optimizer([{"params": list(self.model.parameters())}])
        self.whole = optimizer(self.plain.parameters())
        self.generator = torch.Generator().manual_seed(1)

    def train(self, steps=3, tolerance=1e-5):
        for _ in range(steps):
            calls = [self.arguments(self.generator) for _ in range(world_size())]
            ours, plain = self.call(*calls[rank()]), [self.plain(*call) for call in calls]
            assert_close(ours, plain[rank()], tolerance)
            loss_of(ours).backward()
            (sum(map(loss_of, plain)) / world_size()).backward()
            for optimizer in self.dense, self.whole:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(self.model.full_state_dict(), self.plain.state_dict(), tolerance)

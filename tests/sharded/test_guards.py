"""Ordinary PyTorch habits that must neither go wrong in silence nor hang."""

import copy
import gc
import os
import pickle
import signal
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwright as sw
from support.world import rank


def zero_table(optimizer=torch.optim.SGD):
    config = sw.EmbeddingBagConfig(4, 1, "t", weight_init_min=0, weight_init_max=0)
    collection = sw.EmbeddingBagCollection([config], device="meta")
    sw.apply_optimizer_in_backward(optimizer, collection.parameters(), {"lr": 1})
    return collection


class Scaled(nn.Module):
    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        self.ebc, self.gain = zero_table(optimizer), nn.Parameter(torch.ones(()))

    def forward(self, batch):
        loss = (self.ebc(batch).values() * self.gain).sum()
        return loss, loss.detach()


def ids(*values):
    return sw.KeyedJaggedTensor(["t"], torch.tensor(values), lengths=torch.tensor([len(values)]))


def rows(model):
    return model.full_state_dict()["ebc.embedding_bags.t.weight"].flatten().tolist()


SWITCHES = {
    "collection": lambda model, on: model.module.ebc.requires_grad_(on),
    "table": lambda model, on: model.module.ebc.embedding_bags["t"].requires_grad_(on),
    "weight": lambda model, on: model.module.ebc.embedding_bags["t"].weight.requires_grad_(on),
    "attribute": lambda model, on: setattr(model.ebc.embedding_bags.t.weight, "requires_grad", on),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_table_freezes_and_thaws_after_sharding(switch):
    model = sw.DistributedModelParallel(Scaled())
    for on, expected in [(False, 0), (True, -1)]:
        SWITCHES[switch](model, on)
        assert model.module.ebc.embedding_bags["t"].weight.requires_grad == on
        model(ids(0))[0].backward()
        assert rows(model) == [expected, 0, 0, 0]


def test_freezing_the_model_freezes_its_tables():
    model = sw.DistributedModelParallel(Scaled()).requires_grad_(False)
    assert not model(ids(0))[0].requires_grad


def test_a_meta_tensor_that_no_reset_covers_is_refused():
    with torch.device("meta"):
        linear = nn.Linear(2, 2)
        linear.register_buffer("scale", torch.ones(2))
    with pytest.raises(sw.PlanError, match=r'"1\.scale" was on the meta device'):
        sw.DistributedModelParallel(nn.Sequential(zero_table(), linear))


@pytest.mark.ranks(2)
def test_dense_parts_that_differ_are_refused():
    module = Scaled()
    module.register_buffer("extra", torch.zeros(1 + rank()))
    with pytest.raises(sw.PlanError, match="rank 1 differ"):
        sw.DistributedModelParallel(module)


def test_autograd_grad_takes_no_step():
    model = sw.DistributedModelParallel(Scaled(torch.optim.Adagrad))
    with model.no_sync():
        model(ids(0))[0].backward()
    loss, _ = model(ids(0))
    torch.autograd.grad(loss, model.module.gain, retain_graph=True)
    loss.backward()
    assert rows(model) == pytest.approx([-1, 0, 0, 0])


@pytest.mark.ranks(2)
def test_a_signal_handler_that_calls_the_model_is_refused_not_deadlocked():
    model, refusals = sw.DistributedModelParallel(Scaled()), []

    def save(*_):
        with pytest.raises(sw.ShardwrightError, match="signal handler") as refusal:
            model.state_dict()
        refusals.append(refusal)

    wire = model._world.wire
    wait, before = wire.wait, signal.signal(signal.SIGUSR1, save)
    wire.wait = lambda ticket: (signal.raise_signal(signal.SIGUSR1), wait(ticket))
    model(ids(1))[0].backward()
    wire.wait = wait
    signal.signal(signal.SIGUSR1, before)
    assert refusals and rows(model) == [0, -1, 0, 0]


def test_a_forked_child_reads_a_state_dict_but_cannot_call_the_model():
    model = sw.DistributedModelParallel(Scaled())
    model(ids(2))[0].backward()
    (shard,) = model.state_dict()["ebc.embedding_bags.t.weight"].local_shards()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            with pytest.raises(sw.ShardwrightError, match="forked child"):
                model.state_dict()
            os._exit(shard.tensor.tolist() != [[0], [0], [-1], [0]])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


class Rewinding:
    """Its own iterator, as that of a data loader with persistent workers is."""

    def __iter__(self):
        self.batches = iter([ids(0), ids(1)])
        return self

    def __next__(self):
        return next(self.batches)


def test_a_pipeline_follows_a_rewound_iterator_and_the_inner_models_mode():
    model, loader = sw.DistributedModelParallel(Scaled()), Rewinding()
    pipeline = sw.TrainPipelineSparseDist(model, None, "cpu")
    for training in (True, False, True):
        model.module.train(training)
        batches = iter(loader)
        for _ in range(2):
            pipeline.progress(batches)
    assert rows(model) == [-2, -2, 0, 0]


@pytest.mark.ranks(2)
def test_a_loaders_error_is_raised_on_its_rank_and_named_on_the_others():
    def load():
        yield ids(0)
        if rank() == 1:
            raise OSError("corrupt file")
        yield ids(0)

    pipeline = sw.TrainPipelineSparseDist(sw.DistributedModelParallel(Scaled()), None, "cpu")
    batches = load()
    pipeline.progress(batches)
    with pytest.raises([sw.BatchError, OSError][rank()], match="corrupt file"):
        pipeline.progress(batches)


def test_tiles_go_with_their_model_without_the_cycle_collector():
    sw.DistributedModelParallel(Scaled())  # PyTorch's lazy imports keep their callers' frames.
    gc.disable()
    try:
        model = sw.DistributedModelParallel(Scaled())
        pipeline, batches = sw.TrainPipelineSparseDist(model, None, "cpu"), iter([ids(0)])
        pipeline.progress(batches)
        with pytest.raises(StopIteration):
            pipeline.progress(batches)
        array = weakref.ref(model._engine.arrays[0][0])
        del model, pipeline
        assert array() is None
    finally:
        gc.enable()


def test_a_saved_state_dict_of_version_1_still_loads():
    model = sw.DistributedModelParallel(Scaled())
    saved = Path(__file__).parents[1] / "formats" / "state-dict-v1.pt"
    model.load_state_dict(torch.load(saved, weights_only=True))
    assert rows(model) == [0, -1, 0, -2]


@pytest.mark.ranks(2)
def test_a_construction_that_fails_late_leaves_the_model_as_it_was():
    class Failing(sw.EmbeddingBagCollectionSharder):
        def shard(self, *arguments):
            return super().shard(*arguments) if rank() == 0 else None

    module = Scaled()
    collection = module.ebc
    with pytest.raises(sw.PlanError, match=r"on rank 1, Failing\.shard left"):
        sw.DistributedModelParallel(module, sharders=[Failing()])
    assert module.ebc is collection
    assert rows(sw.DistributedModelParallel(module)) == [0, 0, 0, 0]


def test_a_pipeline_keeps_a_batch_for_every_live_iterator_and_lets_the_others_go():
    model = sw.DistributedModelParallel(Scaled())
    pipeline = sw.TrainPipelineSparseDist(model, None, "cpu")
    iterators = [(ids(row) for row in range(4)) for _ in range(20)]
    for iterator in iterators * 2:
        pipeline.progress(iterator)
    assert rows(model) == [-20, -20, 0, 0]
    abandoned = weakref.ref(iterators.pop(0))
    pipeline.progress(iterators[0])
    assert abandoned() is None


class Cross(nn.Module):
    """Its meta tensors all belong to its children."""

    def __init__(self, first_row):
        super().__init__()
        self.ebc, self.first_row = zero_table(), first_row
        self.linear = nn.Linear(2, 2, device="meta")
        self.kernels = nn.ParameterList([torch.empty(2, 2, device="meta")])

    def reset_parameters(self):
        self.linear.weight.zero_()
        self.kernels[0][self.first_row :] = 3


def test_a_parent_has_the_last_word_on_meta_tensors_and_must_set_every_element():
    module = sw.DistributedModelParallel(Cross(first_row=0)).module
    assert module.linear.weight.eq(0).all() and module.kernels[0].eq(3).all()
    with pytest.raises(sw.PlanError, match=r'"kernels\.0" was on the meta device'):
        sw.DistributedModelParallel(Cross(first_row=1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_sharded_model_refuses_to_be_copied(duplicate):
    with pytest.raises(sw.ShardwrightError, match="cannot be copied or pickled"):
        duplicate(sw.DistributedModelParallel(Scaled()))


@pytest.mark.ranks(2)
def test_the_batch_after_a_mismatched_call_trains_during_a_gradual_move():
    model = sw.DistributedModelParallel(Scaled(), plan={"t": sw.table_wise(0)})
    move = model.begin_reshard({"t": sw.table_wise(1)}, bytes_per_step=4)
    with pytest.raises(sw.BatchError, match="different calls"):
        model.train(rank() == 0)(ids(0))
    model.train()(ids(0))[0].backward()
    assert move.progress == 0.25 and rows(model) == [-1, 0, 0, 0]

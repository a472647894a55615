"""Optimizer state under TorchRec's names. tests/peer runs TorchRec, which has no Adam on a CPU."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from interop.files import in_turn
from support.layouts import plan_for
from support.models import shard, unsharded
from support.tables import ADAM, Table
from support.twins import assert_equal, refused

TAG = Table("tag", 11, 6, ADAM)


def saved_state(path, *keys):
    first, second = torch.randn(11, 6), torch.rand(11, 6)
    state = {"state": {TAG.key: {"tag.momentum1": first, "tag.exp_avg_sq": second}}}
    dcp.save(dict.fromkeys(keys, state) or state, checkpoint_id=path)
    return {"exp_avg": first, "exp_avg_sq": second}


def blank():
    return shard(unsharded([TAG]), plan_for([TAG], "mixed"))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("keys", [(), ("optim",)])
def test_adam_loads_once_it_is_told_the_step(keys, tmp_path):
    model, saved = blank(), saved_state(tmp_path, *keys)
    for step in None, -1, 0.5:
        with refused(model, sw.CheckpointError, "step="):
            sw.load_torchrec_optimizer_state(model, tmp_path, step=step)
    sw.load_torchrec_optimizer_state(model, tmp_path, step=7)
    assert_equal(model.full_optimizer_state_dict(), {TAG.key: saved | {"step": torch.tensor(7)}})


@pytest.mark.ranks(3)
def test_bad_checkpoints(tmp_path):
    model = blank()
    with refused(model, sw.CheckpointError, "not a readable checkpoint"):
        sw.load_torchrec_optimizer_state(model, tmp_path / "absent", step=1)
    saved_state(tmp_path / "two", "student", "teacher")
    with refused(model, sw.CheckpointError, "several", "student", "teacher"):
        sw.load_torchrec_optimizer_state(model, tmp_path / "two", step=1)
    with refused(model, sw.CheckpointError, "typo"):
        sw.load_torchrec_optimizer_state(model, tmp_path / "two", tables=["typo"])
    saved_state(tmp_path / "emptied")
    with in_turn() as writes:
        for file in (tmp_path / "emptied").glob("*.distcp") if writes else ():
            file.unlink()
    with refused(model, sw.CheckpointError, "cannot be read.*distcp"):
        sw.load_torchrec_optimizer_state(model, tmp_path / "emptied", step=1)

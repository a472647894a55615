"""Kills a saving process at its system calls, which are all that the disk can see of it."""

import ctypes
import itertools
import os
import signal
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from support.layouts import plan_for
from support.models import shard, unsharded
from support.tables import ADAGRAD, Table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ptrace")

TABLES = (Table("item", 12, 4, ADAGRAD), Table("user", 6, 3))
TRACE_ME, UNTIL_SYSTEM_CALL = 0, 24
NO_TRACING = 77


def ptrace(request, process=0):
    return ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (request, process, 0, 0)))


def model_filled_with(value):
    module = unsharded(TABLES)
    for parameter in module.parameters():
        parameter.data.fill_(value)
    return shard(module, plan_for(TABLES, "row_wise"), init_data_parallel=False, timeout=10)


def saved_version(folder):
    """It fails unless every value is of one version."""
    model = model_filled_with(-1)
    version = sw.load(model, folder)
    assert all((tensor == version).all() for tensor in model.full_state_dict().values())
    return version


def start_saver(folder, version, rank, world, traced):
    if process := os.fork():
        return process
    status = 1
    try:
        signal.alarm(30)
        torch.set_num_threads(1)
        if world > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            meeting = folder.with_name(f"meeting-{version}").as_uri()
            dist.init_process_group("gloo", meeting, timedelta(seconds=20), world, rank)
        model = model_filled_with(version)
        if traced:
            if ptrace(TRACE_ME) != 0:
                os._exit(NO_TRACING)
            os.kill(os.getpid(), signal.SIGSTOP)
        sw.save(model, folder, extra=version)
        status = 0
    except sw.ShardwrightError:
        status = 2
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def kill_after(process, calls):
    """Whether it had to be killed."""
    for _ in range(2 * calls + 1):  # It stops on the way into each call, and on the way out.
        _, status = os.waitpid(process, 0)
        if not os.WIFSTOPPED(status):
            if os.waitstatus_to_exitcode(status) == NO_TRACING:
                pytest.skip("this system forbids ptrace")
            assert status == 0
            return False
        ptrace(UNTIL_SYSTEM_CALL, process)
    os.kill(process, signal.SIGKILL)
    while os.WIFSTOPPED(os.waitpid(process, 0)[1]):
        pass
    return True


@pytest.mark.parametrize(("world", "victim", "stride"), [(1, 0, 1), (2, 0, 7), (2, 1, 5)])
def test_a_killed_save_leaves_the_old_or_the_new_checkpoint(world, victim, stride, tmp_path):
    folder, outcomes = tmp_path / "saved", []
    sw.save(model_filled_with(0), folder, extra=0)
    for version in itertools.count(1):
        old = saved_version(folder)
        savers = [start_saver(folder, version, r, world, r == victim) for r in range(world)]
        killed = kill_after(savers.pop(victim), version * stride)
        others = [os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in savers]
        found = saved_version(folder)
        assert found in (old, version)
        assert set(others) <= {0, 2}
        if not killed or 0 in others:
            assert found == version
        if not killed:
            break
        outcomes.append(found == version)
    assert outcomes.count(False) >= 25 // stride
    assert stride > 1 or any(outcomes)
    assert len(list(folder.glob("save-*"))) == 1

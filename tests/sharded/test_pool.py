"""A rank that fails in any way fails the test, and leaves the pool fit for the next one."""

import os
import time

import pytest

from support.pool import RanksFailed
from support.world import gather, rank

FAULTS = {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(60)}


def exchange_ranks():
    return gather(rank())


def fail_on_rank_1(fault):
    if rank() == 1:
        FAULTS[fault]()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "ZeroDivisionError"), ("dies", "exit code 3"), ("hangs", "did not finish")],
)
def test_a_fault_is_reported_and_the_pool_recovers(pool, fault, message):
    assert pool.run(2, exchange_ranks) == [[0, 1], [0, 1]]
    with pytest.raises(RanksFailed, match=f"(?s)rank 1: .*{message}"):
        pool.run(2, fail_on_rank_1, fault, timeout=1 if fault == "hangs" else 30)
    assert pool.run(2, exchange_ranks) == [[0, 1], [0, 1]]

"""The memory that a move takes and gives back. Peaks are the kernel's high-water mark."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks import agreement, resident
from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result, within_limit
from benchmarks.rows.memory import DRIFT_MIB, FIXED_MIB
from benchmarks.systems import OURS
from benchmarks.team import Team
from benchmarks.workload import MIB, SAMPLES, Layout, Plan, Setup, Traffic, plan_of, table_of

if TYPE_CHECKING:
    from benchmarks.systems.shardwright import Shardwright

KINDS = ("table_wise", "row_wise", "column_wise", "data_parallel", "table_row_wise", "grid_shard")
TABLE_MIB = 1024
BUDGET_MIB = 64
BUDGET_SLACK_MIB = 32
ATOMIC_SLACK_MIB = 64
LEAK_TABLE_MIB = 16
LEAK_TOURS = 8  # Over 200 moves, and even, so that both levels follow the same kind of tour.


class Usage(NamedTuple):
    """One rank's MiB around one move, above what it held before construction."""

    before: float
    peak: float
    after: float
    tiles_and_state: float  # After the move.


Moves = Mapping[str, Sequence[Usage]]  # By rank.


def experiments() -> Iterator[Experiment]:
    yield Experiment("move", ["budget/pairs", "atomic/pairs", "returned"], _pairs)
    yield Experiment("move", ["budget/swap"], _swap)
    yield Experiment("move", ["leak"], _leak)


def _tour(kinds: Sequence[str]) -> list[str]:
    """A walk from the first kind back to it, in which each ordered pair is one step."""
    first, *rest = kinds
    if not rest:
        return [first]
    return [first, *_tour(rest), first, *(kind for other in rest[1:] for kind in (other, first))]


def _touring_team(settings: Settings, mib: int) -> Team[Any]:
    """On fewer than two hosts of two ranks, some of the six kinds are the same layout."""
    tables = [table_of(settings, "moved", mib)]
    return Team(OURS, Setup(tables, plan=plan_of(tables, KINDS[0]), ranks=4, hosts=2))


def _tour_plans(setup: Setup) -> dict[str, Plan]:
    return {f"{old}-{new}": plan_of(setup.tables, new) for old, new in pairwise(_tour(KINDS))}


def _pairs(settings: Settings, rows: Sequence[str]) -> Rows:
    with _touring_team(settings, TABLE_MIB) as team:
        plans = _tour_plans(team.setup)
        moves: dict[str, Sequence[Usage]] = {}
        if list(rows) != ["atomic/pairs"]:
            sliced = _measure(settings, team, plans, BUDGET_MIB * MIB)
            moves |= {f"budget/{pair}": usage for pair, usage in sliced.items()}
            yield "budget/pairs", _within_budget(sliced)
        if list(rows) != ["budget/pairs"]:
            atomic = _measure(settings, team, plans, None)
            moves |= {f"atomic/{pair}": usage for pair, usage in atomic.items()}
            what = "the peak above the start, less the rank's tiles and state in the new layout"
            yield "atomic/pairs", _worst(atomic, _beyond_new_tiles, ATOMIC_SLACK_MIB, what)
        what = "memory after a move, less the rank's tiles and state"
        yield "returned", _worst(moves, lambda u: u.after - u.tiles_and_state, FIXED_MIB, what)


def _beyond_new_tiles(usage: Usage) -> float:
    return usage.peak - usage.before - usage.tiles_and_state


def _swap(settings: Settings, rows: Sequence[str]) -> Rows:
    tables = [table_of(settings, name, TABLE_MIB) for name in ("left", "right")]
    home = plan_of(tables, "table_wise")
    away = {name: Layout(kind, 1 - rank) for name, (kind, rank) in home.items()}
    with Team[Any](OURS, Setup(tables, plan=home, ranks=2)) as team:
        moves = _measure(settings, team, {"there": away, "back": home}, BUDGET_MIB * MIB)
    yield "budget/swap", _within_budget(moves)


def _leak(settings: Settings, rows: Sequence[str]) -> Rows:
    """Tours take turns to be atomic and sliced. One of each comes first, to warm up."""
    with _touring_team(settings, LEAK_TABLE_MIB) as team:
        plans = list(_tour_plans(team.setup).values())
        budgets = [None, LEAK_TABLE_MIB * MIB // 4]
        tours = 1 if settings.smoke else LEAK_TOURS
        levels = [team.call(_move_through, plans, budgets[i % 2]) for i in range(2 + tours)][1:]
    drift = max(end - start for start, end in zip(levels[0], levels[-1], strict=True))
    note = f"the most that a rank grew over {tours * len(plans)} moves of a small table"
    result = within_limit([drift], DRIFT_MIB, note)
    yield "leak", replace(result, details={"mib_by_tour_and_rank": levels})


def _measure(
    settings: Settings, team: Team[Any], plans: Mapping[str, Plan], budget: int | None
) -> Moves:
    traffic = Traffic(settings.size(SAMPLES))
    weights = agreement.sampled_weights(team, traffic)
    team.call(_freeze_objects)
    moves = {name: team.call(_move, plan, budget) for name, plan in plans.items()}
    agreement.check_unchanged(team, traffic, weights, "moving")
    return moves


def _within_budget(moves: Moves) -> Result:
    what = f"the peak above the larger of before and after, with a budget of {BUDGET_MIB} MiB"
    limit = BUDGET_MIB + BUDGET_SLACK_MIB
    return _worst(moves, lambda usage: usage.peak - max(usage.before, usage.after), limit, what)


def _worst(moves: Moves, figure: Callable[[Usage], float], limit: float, what: str) -> Result:
    """The worst rank of the worst move, with every rank of every move in the details."""
    mib = {name: max(map(figure, by_rank)) for name, by_rank in moves.items()}
    worst = max(mib, key=mib.__getitem__)
    details = {
        name: {"mib": mib[name], "ranks": [usage._asdict() for usage in by_rank]}
        for name, by_rank in moves.items()
    }
    note = f'{what}; the worst of {len(moves)} moves is "{worst}"'
    return replace(within_limit([mib[worst]], limit, note), details=details)


def _freeze_objects(_: "Shardwright") -> None:
    """Or the collection before each move would walk all that PyTorch has imported."""
    gc.collect()
    gc.freeze()


def _move(subject: "Shardwright", plan: Plan, budget: int | None) -> Usage:
    layouts = subject.describe_plan()
    resident.restart_peak()
    before = subject.resident_mib()
    subject.reshard(plan, budget)
    peak, after = subject.peak_mib(), subject.resident_mib()
    if subject.describe_plan() == layouts:
        raise Failed(f"the move to {plan} changed no layout")
    return Usage(before, peak, after, subject.tiles_and_state_mib())


def _move_through(subject: "Shardwright", plans: Sequence[Plan], budget: int | None) -> float:
    for plan in plans:
        subject.reshard(plan, budget)
    gc.collect()
    return subject.resident_mib()

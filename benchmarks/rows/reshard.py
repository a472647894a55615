"""Moving tables between two ranks, with row-wise Adagrad's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, permutations
from typing import Any

from benchmarks import agreement
from benchmarks.experiment import Experiment, Failed, Rows, Settings
from benchmarks.result import Result
from benchmarks.subject import Subject
from benchmarks.systems import BARE_SEND, OURS, TORCHREC
from benchmarks.systems.gloo import BareSend, fresh_pages
from benchmarks.team import Team
from benchmarks.timing import Cost, alternate, cost_of
from benchmarks.workload import (
    SAMPLES,
    Layout,
    Plan,
    Setup,
    Traffic,
    plan_of,
    standard_tables,
    table_bytes,
)

WARMED_BYTES = 768 << 20  # On each rank: more than any side takes for a move.
KINDS = ("table_wise", "row_wise", "column_wise", "data_parallel")
MOVES = {f"{old}-{new}": (old, new) for old, new in permutations(KINDS, 2)}


def experiments() -> Iterator[Experiment]:
    rows = ["torchrec", "memory", "bare"]
    yield Experiment("reshard/one", rows, partial(_between_ranks, 1, 10))
    yield Experiment("reshard/all", rows, partial(_between_ranks, 8, 2))
    yield Experiment("reshard/kinds", list(MOVES), _between_kinds)


def _setup(settings: Settings) -> tuple[Setup, Traffic]:
    tables = standard_tables(settings)
    return Setup(tables, plan=plan_of(tables, "table_wise"), ranks=2), Traffic(
        settings.size(SAMPLES)
    )


def _between_ranks(count: int, target: float, settings: Settings, rows: Sequence[str]) -> Rows:
    """Each turn sends `count` whole tables to the other rank, and the next turn sends them back."""
    setup, traffic = _setup(settings)
    home = plan_of(setup.tables[:count], "table_wise")
    away = {name: Layout(kind, 1 - rank) for name, (kind, rank) in home.items()}
    size = sum(map(table_bytes, setup.tables[:count]))

    def turns(team: Team[Any]) -> Callable[[], Cost]:
        plans = cycle([away, home])

        def turn() -> Cost:
            cost, moved = _reshard(team, next(plans))
            if moved not in (None, size):
                raise Failed(f"{team.system} moved {moved} bytes, and the tables hold {size}")
            if team.system == BARE_SEND:
                team.call(BareSend.release)
            return cost

        return turn

    with ExitStack() as stack:
        systems = [OURS, BARE_SEND] + ([] if list(rows) == ["bare"] else [TORCHREC])
        teams = [stack.enter_context(Team[Any](system, setup)) for system in systems]
        # The steps after the moves agree only if weights and state both arrived.
        for peer in teams[2:]:
            agreement.check(teams[0], peer, traffic)
        costs = alternate(settings, [turns(team) for team in teams])
        for peer in teams[2:]:
            agreement.check(teams[0], peer, traffic)

    times = [[cost.milliseconds for cost in side] for side in costs]
    extra = [[cost.extra_mib for cost in side] for side in costs]
    if len(teams) > 2:
        yield "torchrec", Result("ms", times[0], times[2], "TorchRec", target=target)
        note = "the peak during a move, above what the rank held before it"
        yield "memory", Result("MiB", extra[0], extra[2], "TorchRec", note=note)
    note = f"Gloo sends the same {size / 2**20:.0f} MiB into fresh huge pages, and frees nothing"
    yield "bare", Result("ms", times[0], times[1], "bare send", is_cost=True, target=1.3, note=note)


def _between_kinds(settings: Settings, rows: Sequence[str]) -> Rows:
    """One of the eight tables changes its kind of layout."""
    setup, traffic = _setup(settings)
    with Team[Subject](OURS, setup) as team:
        weights = agreement.sampled_weights(team, traffic)

        def turn(old: str, new: str) -> tuple[Cost, int | None]:
            _reshard(team, {setup.names[0]: Layout(old)})
            return _reshard(team, {setup.names[0]: Layout(new)})

        for row in rows:
            (moves,) = alternate(settings, [partial(turn, *MOVES[row])])
            agreement.check_unchanged(team, traffic, weights, f"the move {row}")
            costs, moved = [cost for cost, _ in moves], moves[0][1] or 0
            times, extra = [cost.milliseconds for cost in costs], [cost.extra_mib for cost in costs]
            note = (
                f"{min(times):.0f}-{max(times):.0f} ms, {moved / 2**20:.0f} MiB moved, "
                f"a peak of {max(extra):.0f} MiB above the start"
            )
            details = {"bytes_moved": moved, "extra_mib": extra}
            yield row, Result("ms", times, note=note, details=details)


def _reshard(team: Team[Any], changes: Plan) -> tuple[Cost, int | None]:
    by_rank = team.call(_timed_reshard, changes)
    return Cost.worst([cost for cost, _ in by_rank]), by_rank[0][1]


def _timed_reshard(system: Subject | BareSend, changes: Plan) -> tuple[Cost, int | None]:
    # A virtual machine may give free pages to its host within seconds, and is then slow to touch
    # them. So every side starts with pages just freed, not only one that follows another.
    fresh_pages(WARMED_BYTES).fill_(1)
    return cost_of(partial(system.reshard, changes))

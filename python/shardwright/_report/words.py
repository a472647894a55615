"""Figures and places in words, for the text and the page alike."""

from itertools import groupby

from shardwright._report.estimate import Estimate, Json, MoveEstimate

_MOST_RUNS = 4


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.0f} bytes" if unit == "bytes" else f"{_three_digits(count)} {unit}"


def milliseconds(value: float) -> str:
    return f"{_three_digits(value)} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape(bands: list[Json]) -> str:
    if not bands or not bands[0]["tiles"]:
        return "empty"
    rows = max(band["rows"][1] for band in bands)
    return f"{rows:,} x {max(tile['columns'][1] for tile in bands[0]['tiles']):,}"


def holders(bands: list[Json]) -> str:
    """Such as "ranks 0-3, 7", or "all ranks + rank 2"."""
    owners = {tile["rank"] for band in bands for tile in band["tiles"]}
    ranks = sorted(owners - {"replicated"})
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    owned = f"rank{'s' * (len(ranks) > 1)} {listed}"
    if len(runs) > _MOST_RUNS:
        owned = counted(len(ranks), "rank")
    return " + ".join(["all ranks"] * ("replicated" in owners) + [owned] * bool(ranks))


def gap(estimate: Estimate) -> str:
    bound = estimate.lower_bound_ms
    return f"{max(estimate.step_ms / bound - 1, 0):.1%}" if bound > 0 else "0.0%"


def move_summary(estimate: Estimate, move: MoveEstimate) -> str:
    if not move.tables:
        return "The current plan stays: no move would pay."
    is_over = any(
        used > rank.capacity.get(device, used)
        for rank in move.ranks_before
        for device, used in rank.devices.items()
    )
    seconds = move.seconds
    pause = milliseconds(seconds * 1000) if seconds < 1 else f"{_three_digits(seconds)} s"
    return (
        f"{'The current plan does not fit. ' * is_over}"
        f"Moving {counted(len(move.tables), 'table')} sends {size(move.bytes)} in about "
        f"{pause}, and takes a step from "
        f"{milliseconds(move.step_ms_before)} to {milliseconds(estimate.step_ms)}."
    )


def _three_digits(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}"

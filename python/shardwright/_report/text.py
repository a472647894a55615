"""A plan and its estimate for a terminal."""

from collections.abc import Sequence

from shardwright._report import words
from shardwright._report.estimate import Estimate, Json, RankEstimate

_BAR_WIDTH = 24


def describe(plan: Json, estimate: Estimate, blocks: str = "█·") -> str:
    """`blocks` are the full and the empty part of a bar. The summary comes last, to be seen."""
    tables = [("table", "shape", "size", "time", "layout", "on", "why")]
    for table in plan["tables"]:
        name, bands, found = table["name"], table["bands"], estimate.tables[table["name"]]
        tables.append(
            (
                # A name comes from a file, and must not steer the terminal.
                name if name.isprintable() else repr(name),
                words.shape(bands),
                words.size(found.bytes),
                words.milliseconds(found.step_ms),
                found.layout,
                words.holders(bands),
                found.why,
            )
        )
    summary = [
        f"{words.counted(len(estimate.tables), 'table')} on "
        f"{words.counted(len(estimate.ranks), 'rank')}, planned in {estimate.seconds:.2f} s.",
        f"Estimated step: {words.milliseconds(estimate.step_ms)} without the dense part, "
        f"{words.gap(estimate)} over the lower bound of "
        f"{words.milliseconds(estimate.lower_bound_ms)}.",
    ]
    if estimate.move is not None:
        summary.append(words.move_summary(estimate, estimate.move))
    parts = (_aligned(tables, right={1, 2, 3}), _ranks(estimate.ranks, blocks), "\n".join(summary))
    return "\n\n".join(parts)


def _ranks(ranks: list[RankEstimate], blocks: str) -> str:
    def bar(value: float, most: float) -> str:
        full = min(_BAR_WIDTH, round(value / most * _BAR_WIDTH)) if most else 0
        return blocks[0] * full + blocks[1] * (_BAR_WIDTH - full)

    devices = [d for d in ("cuda", "cpu", "ssd") if any(d in rank.devices for rank in ranks)]
    slowest = max(rank.step_ms for rank in ranks)
    columns = [["rank", *map(str, range(len(ranks)))]]
    for device in devices:
        used = [rank.devices.get(device, 0) for rank in ranks]
        room = max(rank.capacity.get(device, 0) for rank in ranks)
        title = f"{device}, of {words.size(room)} usable" if room else device
        most = max(room, *used)
        columns += [[title, *(bar(each, most) for each in used)], ["", *map(words.size, used)]]
    columns.append(["step", *(bar(rank.step_ms, slowest) for rank in ranks)])
    columns.append(["", *(words.milliseconds(rank.step_ms) for rank in ranks)])
    return _aligned(list(zip(*columns, strict=True)), right=set(range(0, len(columns), 2)))


def _aligned(rows: Sequence[Sequence[str]], right: set[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'>' if i in right else '<'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)

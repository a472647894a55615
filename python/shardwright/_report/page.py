"""A plan as HTML. It has no script, and its styles reach nothing else in a notebook."""

from html import escape
from pathlib import Path

from shardwright._report import words
from shardwright._report.estimate import Estimate, Json, RankEstimate, TableEstimate

# Past these, ranks are drawn as thin columns, and tables as small pictures with a tool tip.
_MOST_RANKS_IN_ROWS = 16
_MOST_TABLES_IN_FULL = 120
# Thinner columns of many colours would blur into grey.
_MOST_COLOURED_COLUMNS = 64
# A picture is 80 pixels high, so more than this could not be seen.
_MOST_PIECES = 48
_GOLDEN_ANGLE = 137.508


def document(plan: Json, estimate: Estimate | None) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>Sharding plan</title></head><body style="margin:0">{fragment(plan, estimate)}'
        "</body></html>\n"
    )


def fragment(plan: Json, estimate: Estimate | None) -> str:
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    title = words.counted(len(plan["tables"]), "table")
    loads = ""
    if estimate is not None:
        title += f" on {words.counted(len(estimate.ranks), 'rank')}"
        loads = _figures(estimate) + _loads(estimate)
    return (
        f'<div class="sw-plan"><style>{style}</style><h1>{title}</h1>{loads}'
        f"{_tables(plan, estimate)}</div>"
    )


def _figures(estimate: Estimate) -> str:
    figures = [
        (words.milliseconds(estimate.step_ms), "estimated step, without the dense part"),
        (
            words.gap(estimate),
            f"over the lower bound, {words.milliseconds(estimate.lower_bound_ms)}",
        ),
        (words.size(max(rank.bytes for rank in estimate.ranks)), "on the fullest rank"),
        (f"{estimate.seconds:.2f} s", "spent planning"),
    ]
    cells = "".join(f"<div><strong>{value}</strong>{label}</div>" for value, label in figures)
    move = f"<p>{words.move_summary(estimate, estimate.move)}</p>" if estimate.move else ""
    return f'<div class="figures">{cells}</div>{move}'


def _loads(estimate: Estimate) -> str:
    stages = {"": estimate.ranks}
    if estimate.move is not None and estimate.move.tables:
        stages = {", before": estimate.move.ranks_before, ", after": estimate.ranks}
    every: list[RankEstimate] = [rank for ranks in stages.values() for rank in ranks]
    devices = [d for d in ("cuda", "cpu", "ssd") if any(d in rank.devices for rank in every)]
    charts = []
    for stage, ranks in stages.items():
        times = [(rank.step_ms, words.milliseconds(rank.step_ms)) for rank in ranks]
        slowest, bound = max(rank.step_ms for rank in every), estimate.lower_bound_ms
        row = [_chart(f"Step time{stage}", times, slowest, bound, "lower bound")]
        for device in devices:
            used = [rank.devices.get(device, 0) for rank in ranks]
            room = max(rank.capacity.get(device, 0) for rank in every)
            most = max(rank.devices.get(device, 0) for rank in every)
            # A limit far above all bars would flatten them.
            line = room if room <= 4 * most else 0
            note = f"{words.size(room)} usable" if room else ""
            bars = [(float(each), words.size(each)) for each in used]
            row.append(_chart(f"Memory on {device}{stage}", bars, max(most, line), line, note))
        charts.append(f'<div class="charts">{"".join(row)}</div>')
    return "".join(charts)


def _chart(title: str, bars: list[tuple[float, str]], most: float, line: float, note: str) -> str:
    def percent(value: float) -> str:
        return f"{value / most * 100 if most else 0:.1f}%"

    mark = f'<u style="--at:{percent(line)}"></u>' if line else ""
    heading = f"<h2>{title} <small>{'┆ ' * bool(line)}{note}</small></h2>"
    if len(bars) <= _MOST_RANKS_IN_ROWS:
        rows = (
            f'<span>rank {rank}</span><div><i style="width:{percent(value)};{_colour(rank)}"></i>'
            f"{mark}</div><span>{label}</span>"
            for rank, (value, label) in enumerate(bars)
        )
        return f'<section>{heading}<div class="rows">{"".join(rows)}</div></section>'
    columns = (
        f'<i title="rank {rank}: {label}" style="height:{percent(value)};'
        f'{_colour(rank if len(bars) <= _MOST_COLOURED_COLUMNS else 0)}"></i>'
        for rank, (value, label) in enumerate(bars)
    )
    axis = f"<span>rank 0</span><span>{min(bars)[1]} to {max(bars)[1]}</span>"
    return (
        f'<section>{heading}<div class="columns">{"".join(columns)}{mark}</div>'
        f'<div class="axis">{axis}<span>rank {len(bars) - 1}</span></div></section>'
    )


def _tables(plan: Json, estimate: Estimate | None) -> str:
    tables, found, before = list(plan["tables"]), {}, {}
    if estimate is not None:
        found = estimate.tables
        if estimate.move is not None:
            old = {table["name"]: table["bands"] for table in estimate.move._plan_before["tables"]}
            before = {name: old[name] for name in estimate.move.tables}
        tables.sort(key=lambda table: (table["name"] not in before, -found[table["name"]].step_ms))
    in_full = len(tables) <= _MOST_TABLES_IN_FULL
    cards = (
        _card(t["name"], t["bands"], before.get(t["name"]), found.get(t["name"]), in_full)
        for t in tables
    )
    order = ", those that move first" if before else ", the costliest first" if found else ""
    return (
        f"<h2>Tables{order} <small>Rows run down, and columns across. A colour is a rank; "
        '<i class="key all"></i> is on every rank, and <i class="key ssd"></i> on ssd. '
        "Point at a tile for more.</small></h2>"
        f'<div class="{"cards" if in_full else "cards small"}">{"".join(cards)}</div>'
    )


def _card(
    name: str, bands: list[Json], old: list[Json] | None, found: TableEstimate | None, in_full: bool
) -> str:
    pictures = _picture(bands) if old is None else f"{_picture(old)}<em>→</em>{_picture(bands)}"
    facts, where = [words.shape(bands)], words.holders(bands)
    if found is not None:
        facts += [words.size(found.bytes), words.milliseconds(found.step_ms)]
        where = f"{found.layout} on {where}"
    unbroken = (fact.replace(" ", "\N{NO-BREAK SPACE}") for fact in facts)
    lines = [" · ".join(unbroken), where, *([found.why] if found else [])]
    tip = escape("\n".join([name, *lines]))
    text = "".join(f"<p>{escape(line)}</p>" for line in lines) if in_full else ""
    return (
        f'<figure{" class=moved" * (old is not None)} title="{tip}"><div>{pictures}</div>'
        f"<figcaption><h3>{escape(name)}</h3>{text}</figcaption></figure>"
    )


def _picture(bands: list[Json]) -> str:
    drawn = []
    for band, rows in _some(bands, "rows"):
        tiles = []
        for tile, columns in _some(band["tiles"], "columns"):
            rank, device = tile["rank"], tile["device"]
            is_replica = rank == "replicated"
            tip = (
                f"{'every rank' if is_replica else f'rank {rank}'}, {device or 'default device'}: "
                "rows {:,}..{:,}, columns {:,}..{:,}".format(*band["rows"], *tile["columns"])
            )
            classes = " ".join(["all"] * is_replica + ["ssd"] * (device == "ssd"))
            label = ("all" if is_replica else rank) if rows >= 12 and columns >= 20 else ""
            tiles.append(
                f'<i class="{classes}" title="{tip}" style="flex:{columns:.3g};'
                f'{"" if is_replica else _colour(rank)}">{label}</i>'
            )
        drawn.append(f'<div style="flex:{rows:.3g}">{"".join(tiles)}</div>')
    return f'<div class="table">{"".join(drawn)}</div>'


def _some(pieces: list[Json], axis: str) -> list[tuple[Json, float]]:
    """Each piece with its percentage. Of very many, one stands for each run of neighbours."""
    pieces = sorted((p for p in pieces if p[axis][0] < p[axis][1]), key=lambda piece: piece[axis])
    stride = max(1, -(-len(pieces) // _MOST_PIECES))
    runs = [pieces[start : start + stride] for start in range(0, len(pieces), stride)]
    lengths = [sum(piece[axis][1] - piece[axis][0] for piece in run) for run in runs]
    total = sum(lengths)
    return [(run[0], length / total * 100) for run, length in zip(runs, lengths, strict=True)]


def _colour(rank: int) -> str:
    """Neighbouring ranks get hues that lie far apart."""
    return f"--hue:{(250 + rank * _GOLDEN_ANGLE) % 360:.0f}"

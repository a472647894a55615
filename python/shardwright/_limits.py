"""The limits of `docs/limits.md` that Python checks. The core's are in `limits.rs`."""

from shardwright._errors import PlanError

MAX_TABLES = 1 << 16
"""Tables in a model. Each costs a parameter and an optimizer's group on every rank."""

MAX_LAYOUT_TILES = 1 << 18
"""The core's limit, checked here too, since millions of tiles take long to hand over."""

MAX_PLAN_BYTES = 256 << 20
"""A plan's JSON, which is read whole: 128 bytes for each tile that a plan may have."""

MAX_TABLE_LIST_BYTES = 512 * MAX_TABLES
"""The file that `shardwright plan` reads whole."""


def check_table_count(count: int) -> None:
    if count > MAX_TABLES:
        raise PlanError(
            f"there are {count} tables, past the limit of {MAX_TABLES}. Let features share a table."
        )

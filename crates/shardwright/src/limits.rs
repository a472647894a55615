//! The limits that `docs/limits.md` states. Past one, a call is refused at once.
//! Those that Python checks are in `_limits.py`.

/// Tiles in one table's layout: 16 for each of [`MAX_PLANNED_RANKS`].
pub const MAX_LAYOUT_TILES: usize = 1 << 18;

/// Tiles in a plan. Every rank holds them all, and they must fit in [`MAX_MANIFEST_BYTES`].
pub const MAX_PLAN_TILES: usize = 1 << 21;

/// Bytes in one array of one table (32 TiB). A store reserves addresses for all of a table's rows,
/// and a process has 128 TiB of them.
pub const MAX_ARRAY_BYTES: usize = 1 << 45;

/// Columns of a table. A row must be small beside a reshard's packing buffers.
pub const MAX_COLUMNS: usize = 1 << 20;

/// Ids, and bags, in one rank's batch for one collection. Positions in a batch are 32-bit.
pub const MAX_BATCH_IDS: usize = 1 << 31;

/// Rows that one route spans, so that an id counted from the route's base is 32-bit.
pub const ROUTE_ROWS: usize = 1 << 32;

/// Bytes in a checkpoint's manifest, which is read whole.
pub const MAX_MANIFEST_BYTES: usize = 256 << 20;

/// Bytes in the header of a safetensors file. It is that format's own limit.
pub const MAX_HEADER_BYTES: usize = 100_000_000;

/// Ranks that the planner is asked about. Its work grows faster than their number.
pub const MAX_PLANNED_RANKS: usize = 1 << 14;

/// Tables times ranks that the planner is asked about. It may cut every table across every rank.
pub const MAX_PLANNED_PAIRS: usize = 1 << 23;

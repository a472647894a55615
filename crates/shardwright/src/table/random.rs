//! A counter-based generator: each number is a pure function of a key, a row and a column, so it
//! is the same on whichever rank, and in whichever tile, it is drawn.

use twox_hash::XxHash3_64;

/// The numbers of one table, for one purpose.
#[derive(Clone, Copy, Debug)]
pub struct Stream(u64);

/// The numbers of one row.
#[derive(Clone, Copy, Debug)]
pub struct RowStream {
    start: u32,
    mask: u32,
}

impl Stream {
    pub fn for_initial_weights(table: &str, seed: u64) -> Self {
        Self(XxHash3_64::oneshot_with_seed(seed, table.as_bytes()))
    }

    /// It takes no seed, so that a table's arrays and step count are all that a resume needs.
    pub fn for_rounding(table: &str, step: u64) -> Self {
        Self(!XxHash3_64::oneshot_with_seed(step, table.as_bytes()))
    }

    /// SplitMix64's output at position `row`.
    #[inline(always)]
    pub fn row(self, row: usize) -> RowStream {
        let mut bits = self.0.wrapping_add((row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        RowStream { start: bits as u32, mask: (bits >> 32) as u32 }
    }
}

impl RowStream {
    /// MurmurHash3's finaliser over a counter. It stays within 32 bits, so that it vectorises.
    #[inline(always)]
    pub fn bits(self, column: u32) -> u32 {
        let mut bits = self.start.wrapping_add(column.wrapping_mul(0x9e37_79b9)) ^ self.mask;
        bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
        bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
        bits ^ (bits >> 16)
    }

    /// Uniform in `[0, 1)`.
    #[inline(always)]
    pub fn uniform(self, column: u32) -> f32 {
        (self.bits(column) >> 8) as i32 as f32 / (1 << 24) as f32
    }
}

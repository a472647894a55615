//! The traffic of one table: how many ids come, and to which rows.

use serde::Deserialize;

use super::rows::{Heat, Rows, Stretch};

/// What one feature brings on one rank in one step.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Flow {
    pub samples: f64,
    pub ids: f64,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Demand {
    pub features: Vec<Flow>,
    /// False for a sequence look-up.
    pub pooled: bool,
    /// False where no gradient comes back.
    pub trains: bool,
    /// Where each range of rows ends, and its share of the ids. With none, ids are uniform.
    #[serde(default)]
    pub ranges: Vec<(usize, f64)>,
    /// The distinct rows of a step over all ranks, if they were counted. Ids that were hashed fill
    /// every range alike, and yet may repeat far more than uniform ones.
    #[serde(default)]
    pub distinct_rows: Option<f64>,
}

impl Demand {
    pub fn ids(&self) -> f64 {
        self.features.iter().map(|flow| flow.ids).sum()
    }

    /// How many of a rank's bags have an id among rows that get this share of the ids.
    pub fn bags_touched(&self, share: f64) -> f64 {
        let touched = |&Flow { samples, ids }: &Flow| match ids <= samples {
            true => ids * share,
            false => samples * (1.0 - (1.0 - share).max(0.0).powf(ids / samples)),
        };
        self.features.iter().map(touched).sum()
    }

    /// All of a table's rows, in order.
    pub fn spread_over(&self, rows: usize, ranks: usize) -> Rows {
        let uniform = [(rows, 1.0)];
        let ranges = if self.ranges.is_empty() { &uniform[..] } else { &self.ranges };
        let ids = self.ids();
        // Of each range, only the fraction `in_use` of the rows gets any ids.
        let stretches = |in_use: f64| {
            ranges.iter().scan(0, move |start, &(end, share)| {
                let rows = std::mem::replace(start, end)..end;
                let used = rows.len() as f64 * in_use;
                let distinct = |ids: f64| -used * (-ids * share / used).exp_m1();
                let (on_one_rank, on_all_ranks) = (distinct(ids), distinct(ids * ranks as f64));
                let heat = Heat { rows: rows.len() as f64, share, on_one_rank, on_all_ranks };
                Some(Stretch { rows, heat })
            })
        };
        let mut in_use = 1.0;
        if let Some(counted) = self.distinct_rows {
            let mut factor = f64::from(1 << 20);
            while factor > 1.01 {
                let expected: f64 = stretches(in_use / factor).map(|s| s.heat.on_all_ranks).sum();
                // Where ids seldom repeat, a small error in the count would look like great skew.
                if expected >= counted * 1.05 {
                    in_use /= factor;
                }
                factor = factor.sqrt();
            }
        }
        Rows::new(stretches(in_use).collect())
    }
}

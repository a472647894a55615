//! An optimizer's constants for one step of one table, derived in `f64` as PyTorch derives them.

use serde::Serialize;

use crate::table::random::Stream;
use crate::table::{Hyperparameters, Optimizer, Table};

/// With `g = gradient_scale * sum + weight_decay * w`, a row moves by `-step_size` times:
///
/// | Optimizer | Direction |
/// |---|---|
/// | SGD | `g` |
/// | Adagrad | `g / (sqrt(sum) + eps)`, after `sum += g²` |
/// | Row-wise Adagrad | the same, after `sum += mean(g²)` over the whole row |
/// | Adam | `exp_avg / (sqrt(exp_avg_sq) / bias_correction + eps)`, after both moments decay |
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rule {
    pub optimizer: Optimizer,
    pub gradient_scale: f32,
    pub weight_decay: f32,
    pub step_size: f32,
    pub eps: f32,
    /// `1 - beta1` and `1 - beta2`.
    pub moment_gains: (f32, f32),
    pub beta2: f32,
    pub bias_correction: f32,
    pub table_columns: usize,
    #[serde(skip)]
    pub rounding: Stream,
}

impl Rule {
    /// `step` counts from 1. Gradients are averaged over `world_size` ranks.
    pub fn new(table: &Table, settings: &Hyperparameters, step: u64, world_size: usize) -> Self {
        let Hyperparameters { lr, lr_decay, betas: (beta1, beta2), .. } = *settings;
        let count = step as f64;
        let step_size = match table.optimizer {
            Optimizer::Sgd => lr,
            Optimizer::Adagrad | Optimizer::RowWiseAdagrad => lr / (1.0 + (count - 1.0) * lr_decay),
            Optimizer::Adam => lr / (1.0 - beta1.powf(count)),
        };
        Self {
            optimizer: table.optimizer,
            gradient_scale: if settings.maximize { -1.0 } else { 1.0 } / world_size as f32,
            weight_decay: settings.weight_decay as f32,
            step_size: step_size as f32,
            eps: settings.eps as f32,
            moment_gains: ((1.0 - beta1) as f32, (1.0 - beta2) as f32),
            beta2: beta2 as f32,
            bias_correction: (1.0 - beta2.powf(count)).sqrt() as f32,
            table_columns: table.columns,
            rounding: Stream::for_rounding(&table.stream, step),
        }
    }
}

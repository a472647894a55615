//! The fused optimizers: what state each keeps, and which settings it takes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Extent;
use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Sgd,
    Adagrad,
    #[serde(rename = "rowwise_adagrad")]
    RowWiseAdagrad,
    Adam,
}

impl fmt::Display for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl Optimizer {
    pub(super) fn state(self) -> &'static [(&'static str, Extent)] {
        match self {
            Self::Sgd => &[],
            Self::Adagrad => &[("sum", Extent::Element)],
            Self::RowWiseAdagrad => &[("sum", Extent::Row)],
            Self::Adam => &[("exp_avg", Extent::Element), ("exp_avg_sq", Extent::Element)],
        }
    }

    /// Whether an update needs the squared norm of a whole row's gradient.
    pub(crate) fn needs_row_norms(self) -> bool {
        self == Self::RowWiseAdagrad
    }
}

/// One table's settings, as `torch.optim` means them. They may change at every step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hyperparameters {
    pub lr: f64,
    pub lr_decay: f64,
    pub weight_decay: f64,
    pub eps: f64,
    pub betas: (f64, f64),
    pub maximize: bool,
    /// A frozen table takes no update, and its step count stands still.
    pub frozen: bool,
}

impl Hyperparameters {
    pub(crate) fn check(&self, table: &str) -> Result<()> {
        let bounded = [
            ("lr", self.lr, f64::INFINITY),
            ("lr_decay", self.lr_decay, f64::INFINITY),
            ("weight_decay", self.weight_decay, f64::INFINITY),
            ("eps", self.eps, f64::INFINITY),
            ("betas[0]", self.betas.0, 1.0),
            ("betas[1]", self.betas.1, 1.0),
        ];
        for (name, value, bound) in bounded {
            ensure!(
                (0.0..bound).contains(&value),
                Call,
                "table {table:?} has {name} = {value}, which must be at least 0 and below {bound}."
            );
        }
        Ok(())
    }

    /// Every setting as bits, for ranks to compare.
    pub(crate) fn bits(&self) -> [u64; 7] {
        let flags = f64::from(u8::from(self.maximize) + 2 * u8::from(self.frozen));
        [self.lr, self.lr_decay, self.weight_decay, self.eps, self.betas.0, self.betas.1, flags]
            .map(f64::to_bits)
    }
}

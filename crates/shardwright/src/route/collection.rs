//! What a sharded module looks up.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Sum,
    Mean,
    /// A row for each id.
    Sequence,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feature {
    /// Its key in a batch. Two features may read one key.
    pub name: String,
    pub table: usize,
    pub pooling: Pooling,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collection {
    /// What errors call it.
    pub name: String,
    /// In the order of the output. Either all are pooled or none is.
    pub features: Vec<Feature>,
    pub weighted: bool,
}

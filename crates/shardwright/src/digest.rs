//! A hash that is the same in every process, so that ranks can compare what they hold.

use std::hash::{Hash, Hasher};

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = twox_hash::XxHash3_64::new();
    value.hash(&mut hasher);
    hasher.finish()
}

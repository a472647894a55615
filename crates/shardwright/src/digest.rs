//! A hash that is the same in every process, so that ranks can compare what they hold.

use std::hash::{Hash, Hasher};

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}

//! JSON that carries its own checksum: that of the text, with zeros in the checksum's place.

use std::hash::Hasher;
use std::ops::Range;

use twox_hash::XxHash3_64;

pub const DIGITS: usize = 16;
/// What the first `checksum` of a text holds until it is sealed.
pub const BLANK: &str = "0000000000000000";
const KEY: &str = "\"checksum\":\"";

pub fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

/// Fills in the checksum, and returns it.
pub fn seal(text: &mut String) -> String {
    let (place, checksum) = compute(text).expect("the text has a blank checksum");
    text.replace_range(place, &checksum);
    checksum
}

/// The text's checksum, if it is the right one.
pub fn intact(text: &str) -> Option<String> {
    compute(text).and_then(|(place, checksum)| (text[place] == checksum).then_some(checksum))
}

fn compute(text: &str) -> Option<(Range<usize>, String)> {
    let start = text.find(KEY)? + KEY.len();
    let mut hasher = XxHash3_64::new();
    for part in [&text[..start], BLANK, text.get(start + DIGITS..)?] {
        hasher.write(part.as_bytes());
    }
    Some((start..start + DIGITS, hex(hasher.finish())))
}

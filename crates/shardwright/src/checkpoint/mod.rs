//! A manifest and safetensors files. `docs/checkpoint-format.md` specifies them.
//!
//! Reading is a reshard with a file on one side: the saved tiles are intersected with the wanted.

mod blocks;
mod export;
mod folder;
mod header;
mod manifest;
mod open;
mod reader;
mod seal;
#[cfg(test)]
mod tests;
mod whole_rows;
mod writer;

use std::fmt::Display;
use std::path::Path;

pub use blocks::Block;
pub use folder::Staging;
pub use header::TensorSpec;
pub use manifest::{FileEntry, Manifest, Object, Piece, SavedTable, Usage};
pub use open::Checkpoint;
pub use writer::TensorWriter;

use crate::error::Error;

/// An error that names its file. `cause` can follow the file's name in a sentence.
pub fn fault(path: &Path, cause: impl Display) -> Error {
    Error::Checkpoint(format!("{path:?} {cause}."))
}

/// For `map_err`, where the system refused to `verb` a file.
pub fn refusal<'a>(path: &'a Path, verb: &'a str) -> impl Fn(std::io::Error) -> Error + 'a {
    move |error| fault(path, format_args!("could not be {verb}: {error}"))
}

//! Look-ups on a saved model, straight from its mapped files. This is the crate's public API.

mod array;
mod table;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use table::{Bags, Pooling, Table};

use crate::checkpoint::Checkpoint;
use crate::kernel::VectorPath;

/// Why a call failed. The message names the file or the id.
// Neither `Clone` nor `Eq`, so that a later variant may hold an `io::Error`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, damaged, or of a newer format.
    #[error("{0}")]
    Checkpoint(String),
    /// The ids, lengths, weights or output of a look-up do not fit. They are checked first.
    #[error("{0}")]
    Batch(String),
}

/// The tables of a checkpoint or an export. Any number of threads may use them at once.
///
/// ```no_run
/// use shardwright::{Bags, Pooling, Tables};
///
/// let tables = Tables::open("model.safetensors")?;
/// let users = tables.get("user").expect("the model has this table");
/// let mut sums = vec![0.0; 2 * users.columns()];
/// users.pooled(Bags::new(&[7, 8, 9], &[2, 1]), Pooling::Sum, &mut sums)?;
/// # Ok::<(), shardwright::Error>(())
/// ```
pub struct Tables {
    checkpoint: Checkpoint,
    tables: Vec<Table>,
}

impl Tables {
    /// Maps a checkpoint's folder, or an export, whatever layout wrote it. It reads and checks only
    /// headers, so its cost does not follow the size of the tables.
    ///
    /// A later save or export to the same path leaves these tables as they are. Do not overwrite
    /// an open file in place, as `cp` does: the system ends a process whose mapped file is cut.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let open = || {
            let (checkpoint, path) =
                (Checkpoint::open(path.as_ref())?, VectorPath::from_environment()?);
            let files = array::map_files(&checkpoint)?;
            let tables = (0..checkpoint.manifest.tables.len())
                .map(|index| Table::new(&checkpoint, index, &files, path))
                .collect::<crate::error::Result<_>>()?;
            Ok(Self { checkpoint, tables })
        };
        open().map_err(unreadable)
    }

    /// Reads every byte, and compares it with its checksum. Look-ups do not.
    pub fn verify(&self) -> Result<(), Error> {
        self.checkpoint.verify().map_err(unreadable)
    }

    /// The table of this name, as in a plan.
    pub fn get(&self, name: &str) -> Option<&Table> {
        self.iter().find(|table| table.name() == name)
    }

    /// Every table, in the model's order.
    pub fn iter(&self) -> std::slice::Iter<'_, Table> {
        self.tables.iter()
    }
}

impl<'a> IntoIterator for &'a Tables {
    type Item = &'a Table;
    type IntoIter = std::slice::Iter<'a, Table>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

// Servers move these between threads, so a field that could not go along must not compile.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Tables, Error)>();
};

impl std::fmt::Debug for Tables {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(self).finish()
    }
}

fn unreadable(cause: crate::error::Error) -> Error {
    Error::Checkpoint(cause.to_string())
}

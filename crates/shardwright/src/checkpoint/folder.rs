//! How a save replaces a checkpoint without ever losing it.
//!
//! The new files go into a folder of their own, and are synced. One rename then puts the manifest
//! that lists them in place of the old one. Only after that are the old files removed.

use std::collections::hash_map::RandomState;
use std::fs::{self, File, TryLockError};
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::open::{MANIFEST_FILE, read_manifest_file};
use super::{Checkpoint, Manifest, fault, refusal, seal};
use crate::error::Result;
use crate::limits::MAX_MANIFEST_BYTES;

const PREFIX: &str = "save-";
const LOCK_FILE: &str = ".lock";

/// A save under way, held by the one rank that commits it. Dropped before then, it is removed.
pub struct Staging {
    root: PathBuf,
    /// Names the new files' folder.
    pub id: u64,
    lock: File,
    committed: bool,
}

pub fn random_id() -> u64 {
    // A forked child inherits the generator's state.
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}

fn folder_name(id: u64) -> String {
    format!("{PREFIX}{}", seal::hex(id))
}

impl Staging {
    /// A rank's file, within the checkpoint's folder.
    pub fn file_name(id: u64, rank: usize) -> String {
        format!("{}/rank-{rank:05}.safetensors", folder_name(id))
    }

    pub fn begin(root: &Path) -> Result<Self> {
        create_durably(root).map_err(refusal(root, "made a folder"))?;
        let manifest = root.join(MANIFEST_FILE);
        if let Ok(text) = read_manifest_file(&manifest) {
            Manifest::check_replaceable(&manifest, &text, saves_in(root).next().is_some())?;
        }
        let lock_path = root.join(LOCK_FILE);
        let lock = File::options().append(true).create(true).open(&lock_path);
        let lock = lock.map_err(refusal(&lock_path, "created"))?;
        // Some shared file systems have no locks, and must do without.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(fault(root, "is being written by another save. Give each job its own"));
        }
        let staging = Self { root: root.to_owned(), id: random_id(), lock, committed: false };
        // What killed saves left would otherwise fill the disk in a loop of restarts.
        match Checkpoint::open(&manifest) {
            Ok(current) => staging.remove_all_but(&current.manifest),
            Err(_) if matches!(manifest.try_exists(), Ok(false)) => staging.remove_saves(|_| true),
            Err(_) => {}
        }
        let folder = staging.folder();
        fs::create_dir(&folder).map_err(refusal(&folder, "created"))?;
        Ok(staging)
    }

    /// The files that the manifest lists must have been synced.
    pub fn commit(mut self, manifest: &Manifest) -> Result<()> {
        for entry in &manifest.files {
            let path = self.root.join(&entry.path);
            fs::metadata(&path).map_err(refusal(&path, "seen by the rank that commits"))?;
        }
        let (text, draft) = (manifest.to_json(), self.folder().join(MANIFEST_FILE));
        if text.len() > MAX_MANIFEST_BYTES {
            let limit = format!("past the limit of {MAX_MANIFEST_BYTES} bytes");
            return Err(fault(
                &draft,
                format_args!("would be {limit}. Keep large values in tensors"),
            ));
        }
        let write = || {
            let mut file = File::create_new(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            sync_folder(&self.folder())?;
            sync_folder(&self.root)
        };
        write().map_err(refusal(&draft, "written"))?;

        let target = self.root.join(MANIFEST_FILE);
        // Before the rename, which a network file system may carry out and still report as failed.
        self.committed = true;
        fs::rename(&draft, &target).map_err(refusal(&target, "replaced"))?;
        sync_folder(&self.root).map_err(refusal(&self.root, "synced"))?;
        self.remove_all_but(manifest);
        Ok(())
    }

    fn folder(&self) -> PathBuf {
        self.root.join(folder_name(self.id))
    }

    fn remove_all_but(&self, kept: &Manifest) {
        self.remove_saves(|name| !kept.files.iter().any(|f| Path::new(&f.path).starts_with(name)));
    }

    /// What it cannot remove costs only space.
    fn remove_saves(&self, unwanted: impl Fn(&str) -> bool) {
        for name in saves_in(&self.root).filter(|name| unwanted(name)) {
            let _ = fs::remove_dir_all(self.root.join(name));
        }
    }
}

/// The names in a folder that are those of a save's files.
fn saves_in(root: &Path) -> impl Iterator<Item = String> {
    names_in(root).filter(|name| {
        let id = name.strip_prefix(PREFIX).and_then(|id| u64::from_str_radix(id, 16).ok());
        id.is_some_and(|id| folder_name(id) == *name)
    })
}

pub fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder.join(".")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.committed {
            let _ = fs::remove_dir_all(self.folder());
        }
        // Closing would not do: a forked child, such as a data loader's worker, shares the lock.
        let _ = self.lock.unlock();
    }
}

/// Makes a folder and its ancestors, so that they outlast a power cut.
pub fn create_durably(folder: &Path) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(folder)?;
    missing.iter().filter_map(|path| path.parent()).try_for_each(sync_folder)
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder.join("."))?.sync_all() {
        // Not every file system can sync a folder.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTSUP)) => Ok(()),
        outcome => outcome,
    }
}

//! Makes the creation of several sessions atomic across a crash of the server.

use std::fs;
use std::path::{Path, PathBuf};

use cellblock_model::ids::{generate_id, parse_node_index};
use cellblock_model::{IoContext, Result};

use super::files::{remove_tree_or_warn, replace_file};
use super::{Durability, PENDING_BATCHES, Store};

/// A file that lists the ids of uncommitted sessions, one on each line. While it exists, the next
/// start of the server deletes those sessions.
pub(crate) struct PendingBatch(PathBuf);

impl PendingBatch {
    pub(crate) fn begin(store: &Store, session_ids: &[String]) -> Result<Self> {
        let path = store.root.join(PENDING_BATCHES).join(generate_id());
        replace_file(
            &path,
            session_ids.join("\n").as_bytes(),
            Durability::Written,
        )?;
        Ok(Self(path))
    }

    /// Keeps whichever of the sessions exist, with a single `unlink`.
    pub(crate) fn commit(&self) -> Result<()> {
        remove_file(&self.0)
    }

    /// Deletes the sessions of every batch that the previous server left uncommitted.
    pub(super) fn roll_back_all(store: &Store) -> Result<()> {
        let operation = "roll back an interrupted fork";
        for entry in fs::read_dir(store.root.join(PENDING_BATCHES)).context(operation)? {
            let path = entry.context(operation)?.path();
            let ids = fs::read_to_string(&path).context(operation)?;
            for id in ids.lines().filter(|id| parse_node_index(id).is_some()) {
                let directory = store.get_session_directory(id);
                if directory.as_path().exists() {
                    remove_tree_or_warn(directory.as_path());
                }
            }
            remove_file(&path)?;
        }
        Ok(())
    }
}

fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path).context(format_args!("remove {}", path.display()))
}

//! A depth-first walk in name order, for trees of any depth that may change concurrently.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Stat;

use super::error::ignore_missing;
use super::handle::Handle;

/// Ancestors up to this depth stay open. Deeper ones are reopened through `..`, to bound descriptor
/// use.
const MAX_OPEN_ANCESTORS: usize = 32;

pub(super) enum Step {
    /// An entry of [`Walk::directory`]. The walk descends into it only if [`Walk::enter`] is
    /// called.
    Found(OsString, Stat),
    /// The walk has finished this subdirectory of [`Walk::directory`].
    Left(OsString, Stat),
}

pub(super) struct Walk {
    current: Handle,
    /// The unvisited names in the current directory, in reverse order.
    remaining: Vec<OsString>,
    ancestors: Vec<Ancestor>,
    path: PathBuf,
}

struct Ancestor {
    handle: Option<Handle>,
    stat: Stat,
    remaining: Vec<OsString>,
    entered: (OsString, Stat),
}

impl Walk {
    pub(super) fn new(root: Handle) -> io::Result<Self> {
        Ok(Self {
            remaining: list_names_reversed(&root)?,
            current: root,
            ancestors: Vec::new(),
            path: PathBuf::new(),
        })
    }

    pub(super) fn directory(&self) -> &Handle {
        &self.current
    }

    /// The depth of the current directory. The root has depth 0.
    pub(super) fn depth(&self) -> usize {
        self.ancestors.len()
    }

    /// Returns the path of `name` in the current directory, relative to the root.
    pub(super) fn build_path(&self, name: &OsStr) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn step(&mut self) -> io::Result<Option<Step>> {
        while let Some(name) = self.remaining.pop() {
            if let Some(stat) = ignore_missing(self.current.stat_child(&name))? {
                return Ok(Some(Step::Found(name, stat)));
            }
        }
        let Some(ancestor) = self.ancestors.pop() else {
            return Ok(None);
        };
        self.current = match ancestor.handle {
            Some(directory) => directory,
            None => self.current.open_parent(&ancestor.stat)?,
        };
        self.remaining = ancestor.remaining;
        self.path.pop();
        let (name, stat) = ancestor.entered;
        Ok(Some(Step::Left(name, stat)))
    }

    /// Descends into `name`. Returns false if it does not exist or is not a directory.
    pub(super) fn enter(&mut self, name: &OsStr) -> io::Result<bool> {
        let Some(directory) = ignore_missing(self.current.open_directory(name))? else {
            return Ok(false);
        };
        let entered = (name.to_owned(), directory.stat()?);
        let names = ignore_missing(list_names_reversed(&directory))?.unwrap_or_default();
        let parent = std::mem::replace(&mut self.current, directory);
        self.ancestors.push(Ancestor {
            stat: parent.stat()?,
            handle: (self.ancestors.len() < MAX_OPEN_ANCESTORS).then_some(parent),
            remaining: std::mem::replace(&mut self.remaining, names),
            entered,
        });
        self.path.push(name);
        Ok(true)
    }

    /// Skips every entry up to and including `path`, reading only its ancestors.
    pub(super) fn skip_past(&mut self, path: &Path) -> io::Result<()> {
        for name in path {
            self.remaining.retain(|later| later.as_os_str() > name);
            if !self.enter(name)? {
                break;
            }
        }
        Ok(())
    }
}

fn list_names_reversed(directory: &Handle) -> io::Result<Vec<OsString>> {
    let mut names = directory.list_names()?;
    names.sort_unstable_by(|left, right| right.cmp(left));
    names.dedup();
    Ok(names)
}

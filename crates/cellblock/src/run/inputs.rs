//! Collects the host files to copy into the jail, and assigns each its path there.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use cellblock_workspace::FilePath;

const MAX_INPUT_COUNT: usize = 100_000;

pub(super) struct Input {
    pub(super) source: PathBuf,
    pub(super) jail_path: FilePath,
    pub(super) is_directory: bool,
}

/// A relative `path` without `..` is preserved, so that code opens it under the same name as on the
/// host. Any other path is reduced to its base name.
pub(super) fn get_jail_path(path: &Path) -> anyhow::Result<FilePath> {
    let is_descending = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let jail_path = match path.file_name() {
        _ if path.components().all(is_descending) => path.to_owned(),
        Some(name) => name.into(),
        None => path.canonicalize()?.file_name().unwrap_or_default().into(),
    };
    let jail_path = jail_path.to_str().context("its name is not UTF-8")?;
    Ok(FilePath::parse(jail_path)?)
}

/// Returns the inputs in path order, so that each directory precedes its entries.
pub(super) fn collect_inputs<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
) -> anyhow::Result<Vec<Input>> {
    let mut inputs = BTreeMap::new();
    for path in paths {
        get_jail_path(path)
            .and_then(|jail_path| add_input(path, jail_path, &mut inputs))
            .with_context(|| format!("cannot use {} as input", path.display()))?;
    }
    Ok(inputs.into_values().collect())
}

fn add_input(
    path: &Path,
    jail_path: FilePath,
    inputs: &mut BTreeMap<String, Input>,
) -> anyhow::Result<()> {
    let source = path.canonicalize()?;
    let is_directory = source.is_dir();
    ensure!(
        is_directory || source.is_file(),
        "it is not a regular file or a directory"
    );
    ensure!(
        inputs.len() < MAX_INPUT_COUNT,
        "there are more than {MAX_INPUT_COUNT} inputs; share the directory with --mount"
    );
    let existing = inputs.entry(jail_path.to_string()).or_insert(Input {
        source: source.clone(),
        jail_path: jail_path.clone(),
        is_directory,
    });
    ensure!(
        existing.source == source || existing.is_directory && is_directory,
        "{} is already {jail_path} in the jail",
        existing.source.display()
    );
    if !is_directory {
        return Ok(());
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let (kind, path, name) = (entry.file_type()?, entry.path(), entry.file_name());
        // A symlink could expose a host file that the user did not name.
        if !kind.is_file() && !kind.is_dir() {
            eprintln!("cellblock: skipped {path:?}, which is a symlink or a special file");
            continue;
        }
        let name = name.to_str();
        let name = name.with_context(|| format!("the name of {path:?} is not UTF-8"))?;
        add_input(
            &path,
            FilePath::parse(&format!("./{jail_path}/{name}"))?,
            inputs,
        )?;
    }
    Ok(())
}

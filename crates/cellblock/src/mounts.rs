//! `--mount`: host directories that every session receives as datasets.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use cellblock_manager::Config;

#[derive(clap::Args)]
pub(crate) struct MountFlags {
    /// Share a directory read-only at /data/NAME; NAME defaults to its base name (repeatable)
    #[arg(long = "mount", value_name = "[NAME=]DIR")]
    mounts: Vec<String>,
}

impl MountFlags {
    pub(crate) fn apply(&self, config: &mut Config) -> anyhow::Result<()> {
        for mount in &self.mounts {
            add_mount(mount, config).with_context(|| format!("cannot mount {mount}"))?;
        }
        Ok(())
    }
}

fn add_mount(mount: &str, config: &mut Config) -> anyhow::Result<()> {
    let (name, path) = match mount.split_once('=') {
        Some((name, path)) if !name.contains('/') && !Path::new(mount).exists() => {
            (Some(name), path)
        }
        _ => (None, mount),
    };
    let path = expand_home(path);
    let directory = path.canonicalize()?;
    ensure!(directory.is_dir(), "it is not a directory");
    let default_name = path.file_name().or(directory.file_name());
    let name = name
        .or_else(|| default_name?.to_str())
        .filter(|name| Path::new(name).file_name() == Some(name.as_ref()))
        .context("NAME must be a single path component, as in --mount NAME=DIR")?;
    let existing = config
        .datasets
        .entry(name.into())
        .or_insert(directory.clone());
    ensure!(
        *existing == directory,
        "/data/{name} is already {}; give it another name with --mount NAME=DIR",
        existing.display()
    );
    let dataset_names = config.defaults.datasets.get_or_insert_default();
    if !dataset_names.iter().any(|existing| existing == name) {
        dataset_names.push(name.into());
    }
    Ok(())
}

/// Expands a leading `~`, because MCP hosts start the command without a shell.
fn expand_home(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

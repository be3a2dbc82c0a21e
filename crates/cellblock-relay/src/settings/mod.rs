//! The package sources and network options that the host's uv and pip are configured to use.
//!
//! Each tool's settings are read with that tool's own precedence, and the two results are then
//! combined. Project-level files such as `pyproject.toml` are not read.

mod host;
mod network;
mod pip;
mod source;
#[cfg(test)]
mod tests;
mod uv;

use std::collections::HashSet;
use std::path::PathBuf;

use url::Url;

use self::host::Host;
pub use self::network::NetworkSettings;
pub use self::source::{PackageSource, SourceKind};

const PYPI_URL: &str = "https://pypi.org/simple/";

/// A setting that cannot be used. No message quotes a value, because values may hold credentials.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{name} must be {expected}")]
    Value {
        name: String,
        expected: &'static str,
    },
}

/// There is no `Debug` implementation, because the URLs may hold credentials.
#[derive(Clone, Default)]
pub struct IndexSettings {
    /// In search order: `find-links` locations, extra indexes, the default index, public indexes.
    pub sources: Vec<PackageSource>,
    pub network: NetworkSettings,
    /// The options in the host's `uv.toml` files, except those that select package sources.
    pub uv_options: toml::Table,
}

/// The settings of one tool, after its variables and files have been merged.
#[derive(Default)]
struct ToolSettings {
    find_links: Vec<PackageSource>,
    extra_indexes: Vec<PackageSource>,
    default_index: DefaultIndex,
    no_index: bool,
    network: NetworkSettings,
}

#[derive(Default)]
enum DefaultIndex {
    #[default]
    Unset,
    Disabled,
    Configured(PackageSource),
}

impl IndexSettings {
    /// Reads the settings of the current user. If `configured_indexes` is not empty, it replaces
    /// the sources of uv and pip, and only their network options are used.
    pub fn discover(configured_indexes: &[Url]) -> Result<Self, SettingsError> {
        Self::read(&Host::from_process(), configured_indexes)
    }

    fn read(host: &Host, configured_indexes: &[Url]) -> Result<Self, SettingsError> {
        if configured_indexes.is_empty() {
            return Self::read_tool_settings(host);
        }
        let mut settings = Self::read_tool_settings(host).unwrap_or_else(|error| {
            tracing::warn!("ignoring the host's uv and pip settings: {error}");
            Self {
                network: NetworkSettings::from_variables(host),
                ..Self::default()
            }
        });
        settings.sources.clear();
        settings.prepend_indexes(configured_indexes)?;
        Ok(settings)
    }

    /// Searches `indexes` before the current sources. Public indexes still come last.
    pub fn prepend_indexes(&mut self, indexes: &[Url]) -> Result<(), SettingsError> {
        let sources = indexes
            .iter()
            .map(|url| PackageSource::new("packages.indexes", url.clone(), SourceKind::Simple));
        let sources = sources.collect::<Result<Vec<_>, _>>()?;
        self.sources = order_sources(sources.into_iter().chain(self.sources.drain(..)));
        Ok(())
    }

    fn read_tool_settings(host: &Host) -> Result<Self, SettingsError> {
        let (uv, uv_options) = uv::read_settings(host)?;
        let pip = pip::read_settings(host)?;
        let mut sources = [uv.find_links, pip.find_links].concat();
        if !uv.no_index {
            sources.extend(uv.extra_indexes);
            let pip_default = if pip.no_index {
                DefaultIndex::Disabled
            } else {
                sources.extend(pip.extra_indexes);
                pip.default_index
            };
            sources.extend(select_default_indexes(uv.default_index, pip_default));
        }
        Ok(Self {
            sources: order_sources(sources),
            network: uv
                .network
                .merge(pip.network)
                .merge(NetworkSettings::from_variables(host)),
            uv_options,
        })
    }
}

/// uv's default index overrides pip's, unless that would replace a private index with a public one.
fn select_default_indexes(uv: DefaultIndex, pip: DefaultIndex) -> Vec<PackageSource> {
    use DefaultIndex::{Configured, Disabled, Unset};
    match (uv, pip) {
        (Configured(uv), Configured(pip)) if uv.is_public() && !pip.is_public() => vec![pip, uv],
        (Configured(index), _) | (Unset, Configured(index)) => vec![index],
        (Disabled, _) | (Unset, Disabled) => Vec::new(),
        (Unset, Unset) => Url::parse(PYPI_URL)
            .into_iter()
            .flat_map(|url| PackageSource::new("the default index", url, SourceKind::Simple))
            .collect(),
    }
}

/// Removes duplicates and moves public indexes to the end. The order is otherwise preserved.
fn order_sources(sources: impl IntoIterator<Item = PackageSource>) -> Vec<PackageSource> {
    let mut seen = HashSet::new();
    let mut sources = Vec::from_iter(sources);
    sources.retain(|source| seen.insert((source.url.clone(), source.kind)));
    sources.sort_by_key(PackageSource::is_public);
    sources
}

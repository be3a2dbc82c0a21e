//! Access to the variables and files that hold the settings. Tests substitute their own.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use url::Url;

use super::{PackageSource, SettingsError, SourceKind};

pub(super) struct Host {
    pub(super) variables: HashMap<String, String>,
    pub(super) etc_directory: PathBuf,
}

impl Host {
    pub(super) fn from_process() -> Self {
        let mut variables: HashMap<_, _> = env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        // Without `HOME`, both tools use the home directory in the user database.
        if let Some(home) = env::home_dir() {
            variables.insert("HOME".to_owned(), home.to_string_lossy().into_owned());
        }
        Self {
            variables,
            etc_directory: "/etc".into(),
        }
    }

    /// An empty variable counts as unset.
    pub(super) fn get_variable(&self, name: &str) -> Option<&str> {
        let value = self.variables.get(name)?.trim();
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn join_home(&self, relative_path: &str) -> Option<PathBuf> {
        Some(Path::new(self.get_variable("HOME")?).join(relative_path))
    }

    /// Resolves `relative_path` in `XDG_CONFIG_HOME`.
    pub(super) fn join_user_config(&self, relative_path: &str) -> Option<PathBuf> {
        let directory = self.get_variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let directory = directory.or_else(|| self.join_home(".config"))?;
        Some(directory.join(relative_path))
    }

    /// Resolves `relative_path` in each directory of `XDG_CONFIG_DIRS`.
    pub(super) fn join_system_configs(&self, relative_path: &str) -> Vec<PathBuf> {
        match self.get_variable("XDG_CONFIG_DIRS") {
            Some(directories) => env::split_paths(directories)
                .filter(|directory| directory.is_absolute())
                .map(|directory| directory.join(relative_path))
                .collect(),
            None => vec![self.etc_directory.join("xdg").join(relative_path)],
        }
    }

    /// Expands `~/` and makes `path` absolute. An empty `base_directory` is the working directory.
    pub(super) fn resolve_path(&self, path: &str, base_directory: &Path) -> PathBuf {
        let path = path
            .strip_prefix("~/")
            .and_then(|relative_path| self.join_home(relative_path))
            .unwrap_or_else(|| base_directory.join(path));
        path::absolute(&path).unwrap_or(path)
    }

    /// Like pip and uv, treats a `location` that is not a URL as a path. A mistyped URL therefore
    /// fails when it is used, and never falls back to the public index.
    pub(super) fn parse_source(
        &self,
        setting_name: &str,
        location: &str,
        base_directory: &Path,
        kind: SourceKind,
    ) -> Result<PackageSource, SettingsError> {
        let url = Url::parse(location)
            .or_else(|_| Url::from_file_path(self.resolve_path(location, base_directory)))
            .map_err(|()| SettingsError::Value {
                name: setting_name.to_owned(),
                expected: "a URL or a path",
            })?;
        PackageSource::new(setting_name, url, kind)
    }
}

/// Returns `None` if the file is missing or inaccessible, in which case both tools skip it.
pub(super) fn read_optional_file(path: &Path) -> Result<Option<String>, SettingsError> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            tracing::warn!("ignoring {}: {error}", path.display());
            Ok(None)
        }
        Err(error) => Err(SettingsError::File {
            path: path.to_owned(),
            cause: error.to_string(),
        }),
    }
}

/// Accepts the spellings that both pip and uv accept.
pub(super) fn parse_boolean(setting_name: &str, value: &str) -> Result<bool, SettingsError> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => Err(SettingsError::Value {
            name: setting_name.to_owned(),
            expected: "true or false",
        }),
    }
}

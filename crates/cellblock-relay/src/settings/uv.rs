//! uv's settings, as `uv pip install` applies them: `UV_*` variables and `uv.toml` files.
//!
//! Variables take precedence over `[pip]` tables, and those over top-level options. The user's file
//! takes precedence over the system's. Lists are concatenated in that order.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use url::Url;

use super::host::{Host, parse_boolean, read_optional_file};
use super::{
    DefaultIndex, NetworkSettings, PackageSource, SettingsError, SourceKind, ToolSettings,
};

/// The options that select package sources, at the top level and in `[pip]`.
const SOURCE_OPTIONS: [&str; 6] = [
    "index",
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
    "index-strategy",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Options {
    index: Vec<IndexEntry>,
    index_url: Option<String>,
    extra_index_url: Vec<String>,
    find_links: Vec<String>,
    no_index: Option<bool>,
    index_strategy: Option<String>,
    offline: Option<bool>,
    allow_insecure_host: Vec<String>,
    http_proxy: Option<String>,
    https_proxy: Option<String>,
    no_proxy: Vec<String>,
    pip: Option<Box<Options>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct IndexEntry {
    name: Option<String>,
    url: String,
    #[serde(default)]
    default: bool,
    #[serde(default)]
    explicit: bool,
    format: Option<String>,
    authenticate: Option<String>,
    ignore_error_codes: Option<Vec<u16>>,
    /// The directory that a relative `url` is resolved against.
    #[serde(skip)]
    base_directory: PathBuf,
}

struct ConfigFile {
    directory: PathBuf,
    options: Options,
    table: toml::Table,
}

/// Also returns the files' merged options, without those in [`SOURCE_OPTIONS`].
pub(super) fn read_settings(host: &Host) -> Result<(ToolSettings, toml::Table), SettingsError> {
    let files = read_config_files(host)?;
    let pip_tables = files
        .iter()
        .filter_map(|file| Some((file.directory.as_path(), file.options.pip.as_deref()?)));
    let top_tables = files
        .iter()
        .map(|file| (file.directory.as_path(), &file.options));
    let tables: Vec<_> = pip_tables.chain(top_tables).collect();
    let all_options = || tables.iter().map(|(_, options)| *options);

    let strategy = host
        .get_variable("UV_INDEX_STRATEGY")
        .or_else(|| all_options().find_map(|options| options.index_strategy.as_deref()));
    let mut settings = ToolSettings {
        no_index: all_options().find_map(|options| options.no_index) == Some(true),
        network: read_network_settings(host, &files)?,
        ..ToolSettings::default()
    };
    for entry in list_index_entries(host, &files, &tables) {
        let source = PackageSource {
            skips_access_errors: strategy.is_some_and(|name| name.starts_with("unsafe")),
            ..build_source(host, &entry)?
        };
        match (entry.default, entry.explicit, &settings.default_index) {
            (false, false, _) => settings.extra_indexes.push(source),
            (true, false, DefaultIndex::Unset) => {
                settings.default_index = DefaultIndex::Configured(source);
            }
            (true, true, DefaultIndex::Unset) => settings.default_index = DefaultIndex::Disabled,
            // An explicit index serves only a project's pinned packages; only one default counts.
            (false, true, _) | (true, _, _) => {}
        }
    }

    let variable_links = host
        .get_variable("UV_FIND_LINKS")
        .unwrap_or_default()
        .split(',');
    let file_links = tables.iter().flat_map(|(directory, options)| {
        options
            .find_links
            .iter()
            .map(|location| (*directory, location.as_str()))
    });
    settings.find_links = variable_links
        .map(|location| (Path::new(""), location.trim()))
        .chain(file_links)
        .filter(|(_, location)| !location.is_empty())
        .map(|(directory, location)| {
            host.parse_source(
                "uv's find-links",
                location,
                directory,
                SourceKind::FindLinks,
            )
        })
        .collect::<Result<_, _>>()?;
    Ok((settings, merge_other_options(files)))
}

/// In uv's order of precedence. Of several entries with the same name, only the first is kept.
fn list_index_entries(
    host: &Host,
    files: &[ConfigFile],
    tables: &[(&Path, &Options)],
) -> Vec<IndexEntry> {
    let file_entries = || files.iter().flat_map(|file| &file.options.index);
    let mut entries = Vec::new();
    for (variable, default) in [
        ("UV_DEFAULT_INDEX", true),
        ("UV_INDEX", false),
        ("UV_EXTRA_INDEX_URL", false),
        ("UV_INDEX_URL", true),
    ] {
        let value = host.get_variable(variable).unwrap_or_default();
        let items = value.split(|character: char| !default && character.is_whitespace());
        for item in items.filter(|item| !item.is_empty()) {
            // An item is the name of an index in a file, `name=url`, or a URL.
            let entry = file_entries()
                .find(|entry| entry.name.as_deref() == Some(item))
                .cloned()
                .unwrap_or_else(|| parse_index_variable(item));
            entries.push(IndexEntry {
                default,
                explicit: false,
                ..entry
            });
        }
    }
    entries.extend(file_entries().cloned());
    let build_entry = |directory: &Path, url: &String, default| IndexEntry {
        url: url.clone(),
        default,
        base_directory: directory.to_owned(),
        ..IndexEntry::default()
    };
    for (directory, options) in tables {
        let extra_urls = options.extra_index_url.iter();
        entries.extend(extra_urls.map(|url| build_entry(directory, url, false)));
        entries.extend(
            options
                .index_url
                .iter()
                .map(|url| build_entry(directory, url, true)),
        );
    }
    let mut names = HashSet::new();
    entries.retain(|entry| entry.name.clone().is_none_or(|name| names.insert(name)));
    entries
}

fn parse_index_variable(item: &str) -> IndexEntry {
    let (name, url) = match item.split_once('=') {
        Some((name, url)) if !name.contains([':', '/']) => (Some(name.to_owned()), url),
        _ => (None, item),
    };
    IndexEntry {
        name,
        url: url.to_owned(),
        ..IndexEntry::default()
    }
}

fn build_source(host: &Host, entry: &IndexEntry) -> Result<PackageSource, SettingsError> {
    let kind = match entry.format.as_deref() {
        Some("flat") => SourceKind::Flat,
        _ => SourceKind::Simple,
    };
    let mut source = host.parse_source("uv's index", &entry.url, &entry.base_directory, kind)?;
    if let Some(name) = &entry.name {
        apply_credential_variables(host, name, &mut source.url);
    }
    if let Some(status_codes) = &entry.ignore_error_codes {
        source.ignored_status_codes.clone_from(status_codes);
    }
    source.uv_authenticate.clone_from(&entry.authenticate);
    Ok(source)
}

/// Puts `UV_INDEX_{NAME}_USERNAME` and `UV_INDEX_{NAME}_PASSWORD` into `url`.
fn apply_credential_variables(host: &Host, index_name: &str, url: &mut Url) {
    let index_name = index_name
        .to_uppercase()
        .replace(|character: char| !character.is_alphanumeric(), "_");
    // The setters escape every reserved character except `%`, and fail only for a `file` URL.
    let get_escaped = |suffix| {
        let value = host.get_variable(&format!("UV_INDEX_{index_name}_{suffix}"))?;
        Some(value.replace('%', "%25"))
    };
    if let Some(username) = get_escaped("USERNAME") {
        let _ = url.set_username(&username);
    }
    if let Some(password) = get_escaped("PASSWORD") {
        let _ = url.set_password(Some(&password));
    }
}

fn read_network_settings(
    host: &Host,
    files: &[ConfigFile],
) -> Result<NetworkSettings, SettingsError> {
    let insecure_hosts = host.get_variable("UV_INSECURE_HOST").unwrap_or_default();
    let mut network = NetworkSettings {
        insecure_hosts: insecure_hosts
            .split_whitespace()
            .map(str::to_owned)
            .collect(),
        offline: get_flag(host, "UV_OFFLINE")?
            .or_else(|| files.iter().find_map(|file| file.options.offline))
            .unwrap_or(false),
        ..NetworkSettings::default()
    };
    for ConfigFile { options, .. } in files {
        network = network.merge(NetworkSettings {
            insecure_hosts: options.allow_insecure_host.clone(),
            http_proxy: options.http_proxy.clone(),
            https_proxy: options.https_proxy.clone(),
            no_proxy: options.no_proxy.clone(),
            ..NetworkSettings::default()
        });
    }
    Ok(network)
}

fn get_flag(host: &Host, variable: &str) -> Result<Option<bool>, SettingsError> {
    let value = host.get_variable(variable);
    value
        .map(|value| parse_boolean(variable, value))
        .transpose()
}

/// In decreasing order of precedence. uv reads only the first system file that exists.
fn read_config_files(host: &Host) -> Result<Vec<ConfigFile>, SettingsError> {
    if let Some(path) = host.get_variable("UV_CONFIG_FILE") {
        let path = host.resolve_path(path, Path::new(""));
        let file = read_config_file(&path)?.ok_or_else(|| SettingsError::File {
            path,
            cause: "UV_CONFIG_FILE must name a readable file".to_owned(),
        })?;
        return Ok(vec![file]);
    }
    if get_flag(host, "UV_NO_CONFIG")? == Some(true) {
        return Ok(Vec::new());
    }
    let mut paths = Vec::from_iter(host.join_user_config("uv/uv.toml"));
    if get_flag(host, "UV_NO_SYSTEM_CONFIG")? != Some(true) {
        let mut system_paths = host.join_system_configs("uv/uv.toml");
        system_paths.push(host.etc_directory.join("uv/uv.toml"));
        paths.extend(system_paths.into_iter().find(|path| path.is_file()));
    }
    paths
        .iter()
        .filter_map(|path| read_config_file(path).transpose())
        .collect()
}

fn read_config_file(path: &Path) -> Result<Option<ConfigFile>, SettingsError> {
    let Some(text) = read_optional_file(path)? else {
        return Ok(None);
    };
    // The parser's message is omitted, because it can quote a value that holds a password.
    let map_error = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line_number = 1 + text
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count();
        SettingsError::File {
            path: path.to_owned(),
            cause: format!("line {line_number}: invalid TOML syntax or option value"),
        }
    };
    let mut file = ConfigFile {
        directory: path.parent().unwrap_or(path).to_owned(),
        options: toml::from_str(&text).map_err(map_error)?,
        table: toml::from_str(&text).map_err(map_error)?,
    };
    for entry in &mut file.options.index {
        entry.base_directory.clone_from(&file.directory);
    }
    Ok(Some(file))
}

fn merge_other_options(files: Vec<ConfigFile>) -> toml::Table {
    let (mut merged, mut merged_pip) = (toml::Table::new(), toml::Table::new());
    for ConfigFile { mut table, .. } in files.into_iter().rev() {
        if let Some(toml::Value::Table(pip)) = table.remove("pip") {
            merged_pip.extend(pip);
        }
        merged.extend(table);
    }
    for table in [&mut merged, &mut merged_pip] {
        table.retain(|name, _| !SOURCE_OPTIONS.contains(&name));
    }
    merged.insert("pip".to_owned(), merged_pip.into());
    merged
}

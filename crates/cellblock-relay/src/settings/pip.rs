//! pip's settings: `PIP_*` variables and `pip.conf` files.
//!
//! A variable overrides the `[install]` section, which overrides `[global]`. Within a section, a
//! later file overrides an earlier one. Lists are replaced, not concatenated.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};

use super::host::{Host, parse_boolean, read_optional_file};
use super::{
    DefaultIndex, NetworkSettings, PackageSource, SettingsError, SourceKind, ToolSettings,
};

/// Values by normalized option name.
type Options = HashMap<String, String>;

pub(super) fn read_settings(host: &Host) -> Result<ToolSettings, SettingsError> {
    let options = read_options(host)?;
    let get_option = |name| options.get(name).map(|value| trim_quotes(value));
    let get_list = |name| {
        let value = get_option(name).unwrap_or_default();
        value.split_whitespace().map(trim_quotes)
    };
    let get_path = |name| Some(host.resolve_path(get_option(name)?, Path::new("")));
    let parse_source = |name, location, kind| {
        let source = host.parse_source(&format!("pip's {name}"), location, Path::new(""), kind)?;
        Ok(PackageSource {
            skips_access_errors: true,
            ..source
        })
    };
    let parse_sources = |name, kind| -> Result<Vec<_>, SettingsError> {
        get_list(name)
            .map(|location| parse_source(name, location, kind))
            .collect()
    };

    let mut find_links = parse_sources("find-links", SourceKind::FindLinks)?;
    for source in find_links.extract_if(.., |source| source.is_missing()) {
        tracing::warn!("ignoring pip's find-links location {source}, which does not exist");
    }
    Ok(ToolSettings {
        find_links,
        extra_indexes: parse_sources("extra-index-url", SourceKind::Simple)?,
        default_index: match get_option("index-url") {
            Some(location) => {
                DefaultIndex::Configured(parse_source("index-url", location, SourceKind::Simple)?)
            }
            None => DefaultIndex::Unset,
        },
        no_index: parse_boolean("pip's no-index", get_option("no-index").unwrap_or("false"))?,
        network: NetworkSettings {
            ca_bundle: get_path("cert"),
            client_certificate: get_path("client-cert"),
            insecure_hosts: get_list("trusted-host").map(str::to_owned).collect(),
            http_proxy: get_option("proxy").map(str::to_owned),
            https_proxy: get_option("proxy").map(str::to_owned),
            ..NetworkSettings::default()
        },
    })
}

fn read_options(host: &Host) -> Result<Options, SettingsError> {
    let (mut global, mut install) = (Options::new(), Options::new());
    for path in list_config_paths(host) {
        let text = read_optional_file(&path)?.unwrap_or_default();
        let mut sections = parse_ini(&text).map_err(|cause| SettingsError::File { path, cause })?;
        // `configparser` copies `[DEFAULT]` into each section that the same file has.
        let defaults = sections.remove("DEFAULT").unwrap_or_default();
        for (name, merged) in [("global", &mut global), ("install", &mut install)] {
            if let Some(section) = sections.remove(name) {
                merged.extend(defaults.clone().into_iter().chain(section));
            }
        }
    }
    let variables = host.variables.iter().filter_map(|(name, value)| {
        Some((normalize_name(name.strip_prefix("PIP_")?), value.clone()))
    });
    // An empty value hides earlier files' values of its section, but not other sections' values.
    let options = global.into_iter().chain(install).chain(variables);
    Ok(options
        .map(|(name, value)| (name, value.trim().to_owned()))
        .filter(|(_, value)| !value.is_empty())
        .collect())
}

/// In increasing order of precedence: system, user, the installation's own, `PIP_CONFIG_FILE`.
fn list_config_paths(host: &Host) -> Vec<PathBuf> {
    let explicit_path = host.get_variable("PIP_CONFIG_FILE").map(PathBuf::from);
    if explicit_path.as_deref() == Some(Path::new("/dev/null")) {
        return Vec::new();
    }
    let mut paths = host.join_system_configs("pip/pip.conf");
    paths.push(host.etc_directory.join("pip.conf"));
    if !explicit_path.as_deref().is_some_and(Path::exists) {
        paths.extend(host.join_home(".pip/pip.conf"));
        paths.extend(host.join_user_config("pip/pip.conf"));
    }
    // The `sys.prefix` of the first pip on `PATH` is the parent of its `bin` directory.
    let bin_directory =
        env::split_paths(host.get_variable("PATH").unwrap_or_default()).find(|directory| {
            ["pip", "pip3"]
                .iter()
                .any(|name| directory.join(name).is_file())
        });
    paths.extend(bin_directory.and_then(|directory| Some(directory.parent()?.join("pip.conf"))));
    paths.extend(explicit_path);
    paths
}

/// pip keeps the quotes and then ignores the location, which would let a public index replace it.
fn trim_quotes(value: &str) -> &str {
    value.trim_matches(['"', '\''])
}

/// `configparser` has no inline comments, but no URL contains whitespace followed by `#` or `;`.
fn strip_inline_comment(line: &str) -> &str {
    let comment = line
        .match_indices(['#', ';'])
        .find(|(offset, _)| line[..*offset].ends_with(char::is_whitespace));
    comment.map_or(line, |(offset, _)| &line[..offset])
}

fn normalize_name(name: &str) -> String {
    let name = name.trim().to_lowercase().replace('_', "-");
    match name.trim_start_matches("--") {
        "pypi-url" => "index-url".to_owned(),
        name => name.to_owned(),
    }
}

/// Parses the dialect of Python's `configparser`: `=` or `:` as the delimiter, and values that
/// continue on lines with a deeper indent. Returns the options by section name.
fn parse_ini(text: &str) -> Result<HashMap<&str, Options>, String> {
    let mut sections = HashMap::<&str, Options>::new();
    let mut section_name = None;
    let mut current_option: Option<(String, usize)> = None;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, line_number) in lines.zip(1..) {
        let indent = line.len() - line.trim_start().len();
        let line = strip_inline_comment(line).trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        current_option.take_if(|(_, option_indent)| indent <= *option_indent);
        if current_option.is_none()
            && let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']'))
        {
            sections.entry(name).or_default();
            section_name = Some(name);
            continue;
        }
        let Some(options) = section_name.and_then(|name| sections.get_mut(name)) else {
            return Err(format!(
                "line {line_number}: expected a section header such as [global]"
            ));
        };
        if let Some((name, _)) = &current_option {
            options
                .entry(name.clone())
                .or_default()
                .extend(["\n", line]);
            continue;
        }
        let Some((name, value)) = line.split_once(['=', ':']) else {
            return Err(format!("line {line_number}: expected `name = value`"));
        };
        let name = normalize_name(name);
        if options.insert(name.clone(), value.to_owned()).is_some() {
            return Err(format!(
                "line {line_number}: the option is already set in this section"
            ));
        }
        current_option = Some((name, indent));
    }
    Ok(sections)
}

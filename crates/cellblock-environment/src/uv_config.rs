//! Translates [`IndexSettings`] into a `uv.toml` that searches the sources in the relay's order.

use cellblock_relay::{IndexSettings, PackageSource, SourceKind};
use toml::{Table, Value};

/// The variables that would override the generated file.
pub(crate) const SOURCE_VARIABLES: [&str; 6] = [
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_NO_CONFIG",
];

pub(crate) fn render_config(settings: &IndexSettings) -> String {
    let IndexSettings {
        sources, network, ..
    } = settings;
    // uv merges `find-links` with the indexes and takes the highest version. Listing each location
    // as a flat index too stops the search there, before a public index can offer a higher one.
    let mut indexes: Vec<_> = sources.iter().map(build_index_entry).collect();
    let find_links = sources
        .iter()
        .filter(|source| source.kind == SourceKind::FindLinks);
    let find_links: Vec<_> = find_links.map(|source| source.url.as_str()).collect();

    let mut config = settings.uv_options.clone();
    let mut set_option = |name: &str, value: Value| config.insert(name.to_owned(), value);
    match indexes.last_mut() {
        // Without a default index, uv would add PyPI.
        Some(last) => last.insert("default".to_owned(), true.into()),
        None => set_option("no-index", true.into()),
    };
    set_option("index", indexes.into());
    set_option("find-links", find_links.into());
    set_option("allow-insecure-host", network.insecure_hosts.clone().into());
    for (name, proxy) in [
        ("http-proxy", &network.http_proxy),
        ("https-proxy", &network.https_proxy),
    ] {
        if let Some(proxy) = proxy {
            set_option(name, proxy.as_str().into());
        }
    }
    config.to_string()
}

fn build_index_entry(source: &PackageSource) -> Table {
    let format = match source.kind {
        SourceKind::Simple => "simple",
        SourceKind::Flat | SourceKind::FindLinks => "flat",
    };
    let status_codes = source.ignored_status_codes.iter().copied().map(i64::from);
    let options = [
        ("url", Value::from(source.url.as_str())),
        ("format", format.into()),
        ("ignore-error-codes", Vec::from_iter(status_codes).into()),
        (
            "authenticate",
            source.uv_authenticate.as_deref().unwrap_or("auto").into(),
        ),
    ];
    options
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

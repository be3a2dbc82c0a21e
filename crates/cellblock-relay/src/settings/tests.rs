//! Cases that need `/etc` or public host names. `tests/analysis/test_index_settings.py` compares
//! the others with the real uv and pip.

use std::fs;

use super::*;

type Pairs<'a> = &'a [(&'a str, &'a str)];

/// Reads the settings of a host with `variables` and with `files` under `home/` and `etc/`.
fn read_settings(variables: Pairs, files: Pairs) -> Result<IndexSettings, SettingsError> {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let home = root.path().join("home");
    let variables = variables
        .iter()
        .copied()
        .chain([("HOME", home.to_str().unwrap())]);
    let host = Host {
        variables: variables
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        etc_directory: root.path().join("etc"),
    };
    IndexSettings::read(&host, &[])
}

/// Returns the sources' host names in search order, separated by spaces.
fn list_hosts(variables: Pairs, files: Pairs) -> String {
    let sources = read_settings(variables, files).unwrap().sources;
    let hosts = sources
        .iter()
        .map(|source| source.url.host_str().unwrap_or("local"));
    Vec::from_iter(hosts).join(" ")
}

const SYSTEM_PIP_CONF: (&str, &str) = (
    "etc/pip.conf",
    "[global]\nindex-url = https://system/simple\ncert: /authority.pem\n",
);

#[test]
fn default_index_is_pypi() {
    assert_eq!(list_hosts(&[("PIP_INDEX_URL", "")], &[]), "pypi.org");
    assert_eq!(
        list_hosts(&[("PIP_CONFIG_FILE", "/dev/null")], &[SYSTEM_PIP_CONF]),
        "pypi.org"
    );
}

#[test]
fn pip_files_are_merged() {
    let user = "[global]\n# a comment\nindex_url=https://user/simple\n\
                extra-index-url =\n  https://one\n  https://two\n\
                [search]\nindex-url = https://search\n";
    let files = [SYSTEM_PIP_CONF, ("home/.config/pip/pip.conf", user)];
    assert_eq!(list_hosts(&[], &files), "one two user");
    let settings = read_settings(&[("SSL_CERT_FILE", "/general.pem")], &files).unwrap();
    assert_eq!(settings.network.ca_bundle, Some("/authority.pem".into()));
}

#[test]
fn uv_lists_are_concatenated_in_uv_order() {
    let build_file = |name| {
        format!(
            "index-url = 'https://{name}-main'\nextra-index-url = ['https://{name}-top']\n\
             [[index]]\nurl = 'https://{name}-index'\n\
             [[index]]\nname = 'shadowed'\nurl = 'https://{name}-named'\n\
             [[index]]\nurl = 'https://{name}-explicit'\nexplicit = true\n\
             [pip]\nextra-index-url = ['https://{name}-pip']\n"
        )
    };
    let (user, system) = (build_file("user"), build_file("system"));
    assert_eq!(
        list_hosts(
            &[
                ("UV_EXTRA_INDEX_URL", "https://c"),
                ("UV_INDEX", "https://a b=https://b")
            ],
            &[
                ("home/.config/uv/uv.toml", &user),
                ("etc/uv/uv.toml", &system)
            ]
        ),
        "a b c user-index user-named system-index user-pip system-pip user-top system-top user-main"
    );
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    for (path, text) in [
        (
            "etc/pip.conf",
            "\u{feff}[global]\r\nindex-url = https://own\r\n",
        ),
        (
            "etc/uv/uv.toml",
            "\u{feff}[pip]\r\nindex-url = 'https://own'\r\n",
        ),
    ] {
        assert_eq!(list_hosts(&[], &[(path, text)]), "own");
    }
}

#[test]
fn quotes_and_inline_comments_in_pip_conf_do_not_drop_an_index() {
    let text = "[global]\nindex-url = \"https://main\"  # mirror\n\
                extra-index-url = 'https://one' ; first\n  'https://two'\n\
                find-links = \"https://links\"\n";
    assert_eq!(
        list_hosts(&[], &[("etc/pip.conf", text)]),
        "links one two main"
    );
}

#[test]
fn uv_default_index_overrides_pip_and_extras_are_combined() {
    let variables = [
        ("PIP_INDEX_URL", "https://pip"),
        ("PIP_EXTRA_INDEX_URL", "https://pip-extra"),
        ("UV_INDEX", "https://uv-extra"),
        ("UV_DEFAULT_INDEX", "mirror=https://uv"),
    ];
    assert_eq!(list_hosts(&variables[..1], &[SYSTEM_PIP_CONF]), "pip");
    assert_eq!(list_hosts(&variables[..3], &[]), "uv-extra pip-extra pip");
    assert_eq!(list_hosts(&variables, &[]), "uv-extra pip-extra uv");
}

#[test]
fn public_index_is_searched_last() {
    for (private, public) in [
        ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"),
        ("PIP_EXTRA_INDEX_URL", "PIP_INDEX_URL"),
        ("UV_DEFAULT_INDEX", "UV_INDEX"),
        ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"),
    ] {
        let variables = [(private, "https://private"), (public, PYPI_URL)];
        assert_eq!(
            list_hosts(&variables, &[]),
            "private pypi.org",
            "{variables:?}"
        );
    }
    let mut settings = IndexSettings::default();
    let urls = [PYPI_URL, "https://private"].map(|url| url.parse().unwrap());
    settings.prepend_indexes(&urls).unwrap();
    assert_eq!(settings.sources[0].url.host_str(), Some("private"));
}

#[test]
fn no_index_disables_pypi() {
    let no_index = ("PIP_NO_INDEX", "Yes");
    assert_eq!(list_hosts(&[no_index], &[SYSTEM_PIP_CONF]), "");
    assert_eq!(
        list_hosts(&[no_index, ("UV_INDEX", "https://uv")], &[]),
        "uv"
    );
    assert_eq!(list_hosts(&[("PIP_NO_INDEX", "0")], &[]), "pypi.org");
    let explicit_default = "[[index]]\nurl = 'https://a'\ndefault = true\nexplicit = true";
    assert_eq!(list_hosts(&[], &[("etc/uv/uv.toml", explicit_default)]), "");
}

#[test]
fn named_index_gets_credentials_that_display_omits() {
    let file = "[[index]]\nname = 'in-house'\nurl = 'https://main/token'\ndefault = true\n";
    let variables = [
        ("UV_INDEX_IN_HOUSE_USERNAME", "me"),
        ("UV_INDEX_IN_HOUSE_PASSWORD", "p@ss%41"),
    ];
    let settings = read_settings(&variables, &[("home/.config/uv/uv.toml", file)]).unwrap();
    assert_eq!(
        settings.sources[0].url.as_str(),
        "https://me:p%40ss%2541@main/token/"
    );
    assert_eq!(settings.sources[0].to_string(), "https://main");
}

#[test]
fn mistyped_index_does_not_become_pypi() {
    assert_eq!(
        list_hosts(&[("PIP_INDEX_URL", "mirror.test/simple")], &[]),
        "local"
    );
}

#[test]
fn invalid_file_is_an_error_that_omits_values() {
    for (path, text, expected) in [
        (
            "etc/uv/uv.toml",
            "\nindex-url = https://u:secret@a",
            "uv.toml: line 2",
        ),
        (
            "etc/uv/uv.toml",
            "extra-index-url = 'https://u:secret@a'",
            "uv.toml: line 1",
        ),
        (
            "etc/pip.conf",
            "index-url = https://u:secret@a",
            "line 1: expected a section",
        ),
        (
            "etc/pip.conf",
            "[global]\nindex-url = a\nindex_url = secret",
            "line 3",
        ),
        (
            "etc/pip.conf",
            "[global]\nindex-url = s3://secret",
            "index-url must be an http",
        ),
    ] {
        let error = read_settings(&[], &[(path, text)])
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains(expected) && !error.contains("secret"),
            "{error}"
        );
    }
}

#[test]
fn insecure_host_matches_its_name_and_optional_port() {
    let variables = [
        ("PIP_TRUSTED_HOST", "a b:8443"),
        ("UV_INSECURE_HOST", "https://c"),
    ];
    let network = read_settings(&variables, &[]).unwrap().network;
    let matches = ["a:1", "b:8443", "c", "b", "sub.a"]
        .map(|host| network.is_insecure_host(&format!("https://{host}/").parse().unwrap()));
    assert_eq!(matches, [true, true, true, false, false]);
}

//! The search across sources: local and flat sources, access errors and `.netrc`.

use std::fs;
use std::path::Path;

use cellblock_relay::{IndexSettings, PackageSource, SourceKind};
use url::Url;

use crate::origin::Origin;
use crate::relay::{HTML, Relay, build_settings, publish};

/// Starts a relay for `sources` followed by `public`.
async fn start_relay(sources: Vec<PackageSource>, public: &Origin) -> Relay {
    Relay::start_with(public, |config| {
        config.settings.sources.splice(..0, sources);
    })
    .await
}

fn build_local_source(path: &Path, kind: SourceKind) -> PackageSource {
    PackageSource::new("test", Url::from_file_path(path).unwrap(), kind).unwrap()
}

/// An index that pip's settings name. pip skips an index that returns 401 or 403.
fn build_pip_source(url: &str) -> PackageSource {
    PackageSource {
        skips_access_errors: true,
        ..build_settings(&[url.to_owned()]).sources.remove(0)
    }
}

fn write_file(path: &Path, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[tokio::test]
async fn find_links_are_merged_and_hide_later_indexes() {
    let directory = tempfile::tempdir().unwrap();
    let (remote, public) = (Origin::start().await, Origin::start().await);
    write_file(
        &directory.path().join("My_Lib-1.0-py3-none-any.whl"),
        "local",
    );
    write_file(&directory.path().join("demo-2fa-1.0.tar.gz"), "");
    write_file(&directory.path().join("demo_2fa-1.0-py3-none-any.whl"), "");
    write_file(&directory.path().join("demo-1.0.txt"), "");
    remote.set_response(
        "/links",
        HTML,
        "<a href='my-lib-2.0.tar.gz'><a href='file:///my-lib-3.0.zip'>",
    );
    remote.set_response("/my-lib-2.0.tar.gz", "200 OK", "remote");
    publish(&public, "my-lib", "public");
    let demo = publish(&public, "demo", "public");
    let remote_url = remote.url("/links").parse().unwrap();
    let sources = vec![
        build_local_source(directory.path(), SourceKind::FindLinks),
        PackageSource::new("test", remote_url, SourceKind::FindLinks).unwrap(),
    ];
    let relay = start_relay(sources, &public).await;

    assert_eq!(
        relay
            .fetch_text("/files/my-lib/My_Lib-1.0-py3-none-any.whl")
            .await,
        "200 local"
    );
    assert_eq!(
        relay.fetch_text("/files/my-lib/my-lib-2.0.tar.gz").await,
        "200 remote"
    );
    assert!(
        !relay
            .fetch_text("/simple/my-lib/")
            .await
            .contains("my-lib-3.0")
    );
    assert_eq!(public.count_requests("/simple/my-lib/"), 0);
    assert_eq!(relay.fetch_text(&demo).await, "200 public");

    remote.set_response("/links", "404 Not Found", "");
    assert!(
        relay
            .fetch_text(&publish(&public, "other", "public"))
            .await
            .starts_with("502")
    );
}

#[tokio::test]
async fn missing_local_index_ends_the_search() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("simple");
    let public = Origin::start().await;
    let [paged, unpaged, absent, late] =
        ["paged", "unpaged", "absent", "late"].map(|name| publish(&public, name, "public"));
    write_file(
        &root.join("paged/index.html"),
        "<a href='../../paged-1.0.zip'>",
    );
    write_file(&directory.path().join("paged-1.0.zip"), "private");
    write_file(&root.join("unpaged/unpaged-1.0.zip"), "private");
    let relay = start_relay(vec![build_local_source(&root, SourceKind::Simple)], &public).await;

    assert_eq!(relay.fetch_text(&paged).await, "200 private");
    assert_eq!(relay.fetch_text(&unpaged).await, "200 private");
    assert_eq!(relay.fetch_text(&absent).await, "200 public");

    fs::remove_dir_all(&root).unwrap();
    let response = relay.fetch_text(&late).await;
    assert!(
        response.starts_with("502") && !response.contains("simple"),
        "{response}"
    );
}

#[tokio::test]
async fn access_error_is_skipped_only_when_the_project_is_unknown() {
    let listing = "<a href='listed/'>";
    for (user_info, root_status, root_page, project_status, is_skipped) in [
        ("", "403 Forbidden", "", "403 Forbidden", true),
        ("", "404 Not Found", "", "403 Forbidden", true),
        ("", "401 Unauthorized", "", "403 Forbidden", false),
        ("", "401 Unauthorized", "", "401 Unauthorized", false),
        ("user:expired@", "403 Forbidden", "", "403 Forbidden", false),
        ("user:valid@", HTML, listing, "403 Forbidden", true),
        ("user:valid@", HTML, listing, "401 Unauthorized", true),
        (
            "user:valid@",
            HTML,
            "<a href='/login'>",
            "401 Unauthorized",
            false,
        ),
        (
            "user:valid@",
            HTML,
            "<a href='/simple/Demo/'>",
            "403 Forbidden",
            false,
        ),
        ("", HTML, listing, "500 Internal Server Error", false),
        ("", HTML, listing, "410 Gone", false),
    ] {
        let (private, public) = (Origin::start().await, Origin::start().await);
        private.set_response("/simple/", root_status, root_page);
        private.set_response("/simple/demo/", project_status, "");
        let file = publish(&public, "demo", "public");
        let source = build_pip_source(&format!("http://{user_info}{}/simple", private.address));

        let response = start_relay(vec![source], &public)
            .await
            .fetch_text(&file)
            .await;

        let case = format!("{user_info} {root_status} {root_page} {project_status}: {response}");
        assert!(
            response.starts_with(if is_skipped { "200" } else { "502" }),
            "{case}"
        );
        assert_eq!(public.requests().is_empty(), !is_skipped, "{case}");
    }
}

#[tokio::test]
async fn revoked_access_is_detected_from_a_project_served_earlier() {
    let (private, public) = (Origin::start().await, Origin::start().await);
    let [known, unknown, hidden] =
        ["known", "unknown", "hidden"].map(|name| publish(&public, name, "public"));
    publish(&private, "known", "private");
    for path in ["/simple/", "/simple/unknown/", "/simple/hidden/"] {
        private.set_response(path, "403 Forbidden", "");
    }
    let mut relay = start_relay(vec![build_pip_source(&private.url("/simple"))], &public).await;
    assert_eq!(relay.fetch_text(&known).await, "200 private");
    assert_eq!(relay.fetch_text(&unknown).await, "200 public");

    private.set_response("/simple/known/", "403 Forbidden", "");
    relay.expire_cache().await;
    relay.restart().await;

    assert_eq!(relay.fetch_text(&known).await, "200 private");
    assert!(relay.fetch_text(&hidden).await.contains("returned 403"));
}

#[tokio::test]
async fn netrc_is_reread_and_its_default_entry_stays_on_the_index_origin() {
    let directory = tempfile::tempdir().unwrap();
    let netrc_path = directory.path().join(".netrc");
    let (index, storage) = (Origin::start().await, Origin::start().await);
    index.set_response(
        "/simple/lib/",
        HTML,
        format!("<a href='{}'>", storage.url("/lib-1.zip")),
    );
    storage.set_response("/lib-1.zip", "200 OK", "source");
    let relay = Relay::start_with(&index, |config| {
        config.settings.network.netrc_path = Some(netrc_path.clone());
    })
    .await;

    write_file(&netrc_path, "default login user password first");
    assert_eq!(relay.fetch_text("/files/lib/lib-1.zip").await, "200 source");
    write_file(
        &netrc_path,
        "machine 127.0.0.1\r\nlogin user\r\npassword \"p%41 s\"\r\n",
    );
    relay.fetch_text("/simple/other/").await;

    let requests = index.requests();
    assert!(
        requests[0].contains("Basic dXNlcjpmaXJzdA=="),
        "{requests:?}"
    );
    assert!(
        requests[1].contains("Basic dXNlcjpwJTQxIHM="),
        "{requests:?}"
    );
    assert!(!storage.requests().concat().contains("authorization"));
}

#[tokio::test]
async fn configured_proxy_is_used_and_offline_mode_sends_nothing() {
    let (index, proxy) = (Origin::start().await, Origin::start().await);
    proxy.set_response(&index.url("/simple/lib/"), HTML, "<a href='lib-1.zip'>");
    let mut relay = Relay::start_with(&index, |config| {
        let IndexSettings { network, .. } = &mut config.settings;
        network.http_proxy = Some(proxy.url(""));
        network.no_proxy = vec!["other.test".to_owned()];
    })
    .await;
    assert!(relay.fetch_text("/simple/lib/").await.contains("lib-1.zip"));

    relay.config.settings.network.offline = true;
    relay.expire_cache().await;
    relay.restart().await;

    assert!(relay.fetch_text("/simple/lib/").await.contains("lib-1.zip"));
    assert!(relay.fetch_text("/simple/other/").await.contains("offline"));
    assert_eq!((proxy.requests().len(), index.requests().len()), (1, 0));
}

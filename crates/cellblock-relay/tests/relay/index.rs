//! What the relay forwards in each direction, and what it filters out.

use cellblock_relay::{Index, IndexConfig};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::origin::{Origin, read_head};
use crate::relay::{HTML, JSON, Relay, build_settings, publish, sha256};

async fn fetch_json_page(relay: &Relay, project: &str) -> Value {
    let accept = "text/html; q=0.01, application/vnd.pypi.simple.v1+json";
    let request = relay
        .request(Method::GET, &format!("/simple/{project}/"))
        .header("accept", accept);
    request.send().await.unwrap().json().await.unwrap()
}

#[tokio::test]
async fn page_attributes_are_preserved_in_both_formats() {
    let index = Origin::start().await;
    let mut files = json!([
        {
            "filename": "my_lib-1.0+cpu-py3-none-any.whl",
            "url": "../../pool/my_lib-1.0%2Bcpu-py3-none-any.whl?token=hidden",
            "hashes": {"sha256": sha256("wheel")},
            "requires-python": ">=3.9,<4",
            "yanked": "a \"bad\" <build> & 坏",
            "size": 5,
            "upload-time": "2024-01-02T03:04:05Z",
            "core-metadata": {"sha256": sha256("Name: my-lib")},
        },
        {"filename": "My.Lib-0.9.tar.gz", "url": "old", "hashes": {"md5": "00ff"}, "yanked": true, "size": 1},
    ]);
    index.set_response(
        "/simple/my-lib/",
        JSON,
        json!({"versions": ["0.9", "1.0+cpu"], "files": files}).to_string(),
    );
    index.set_response(
        "/pool/my_lib-1.0%2Bcpu-py3-none-any.whl?token=hidden",
        "200 OK",
        "wheel",
    );
    index.set_response(
        "/pool/my_lib-1.0%2Bcpu-py3-none-any.whl.metadata?token=hidden",
        "200 OK",
        "Name: my-lib",
    );
    files[0]["url"] = "/files/my-lib/my_lib-1.0+cpu-py3-none-any.whl".into();
    files[1]["url"] = "/files/my-lib/My.Lib-0.9.tar.gz".into();

    let relay = Relay::start(&index).await;
    assert_eq!(
        fetch_json_page(&relay, "My_Lib").await,
        json!({"meta": {"api-version": "1.1"}, "name": "my-lib", "versions": ["0.9", "1.0+cpu"], "files": files})
    );
    let wheel = "/files/my-lib/my_lib-1.0%2Bcpu-py3-none-any.whl";
    assert_eq!(relay.fetch_text(wheel).await, "200 wheel");
    assert_eq!(
        relay.fetch_text(&format!("{wheel}.metadata")).await,
        "200 Name: my-lib"
    );

    let html = relay.get("/simple/my-lib").await.text().await.unwrap();
    assert!(
        html.contains(r#"data-requires-python="&gt;=3.9,&lt;4""#),
        "{html}"
    );
    index.set_response("/simple/my-lib/", HTML, html);
    assert_eq!(
        fetch_json_page(&Relay::start(&index).await, "my-lib").await,
        json!({"meta": {"api-version": "1.0"}, "name": "my-lib", "files": files})
    );
}

#[tokio::test]
async fn links_are_parsed_as_html5() {
    let index = Origin::start().await;
    index.set_response("/simple/lib/", "301 Moved\r\nlocation: /moved/lib/", "");
    let page = "<!-- <a href='lib-0.1.zip'> --><BASE href=pool/><A HREF=lib-1.0.zip?a=1&amp;b=2 data-dist-info-metadata=true>
        <a href='../'>up</a> <a href='file:///lib-2.0.zip'></a> <a href='lib-extras-1.0.zip'></a> <a href='again/lib-1.0.zip'>";
    index.set_response("/moved/lib/", HTML, page);
    index.set_response("/moved/lib/pool/lib-1.0.zip?a=1&b=2", "200 OK", "source");
    let relay = Relay::start(&index).await;

    assert_eq!(
        fetch_json_page(&relay, "lib").await["files"],
        json!([{"filename": "lib-1.0.zip", "url": "/files/lib/lib-1.0.zip", "hashes": {}, "core-metadata": true}])
    );
    assert_eq!(
        relay.fetch_text("/files/lib/lib-1.0.zip").await,
        "200 source"
    );
    assert!(
        relay
            .fetch_text("/files/lib/lib-extras-1.0.zip")
            .await
            .contains("lists no such file")
    );
}

#[tokio::test]
async fn nothing_but_pages_and_listed_files_is_relayed() {
    let index = Origin::start().await;
    let file = publish(&index, "lib", "source");
    let relay = Relay::start(&index).await;
    for path in [
        "/simple/lib/?note=smuggled",
        &format!("{file}?note=smuggled"),
    ] {
        let request = relay
            .request(Method::GET, path)
            .header("user-agent", "smuggled")
            .header("cookie", "smuggled");
        assert_eq!(request.body("smuggled").send().await.unwrap().status(), 200);
    }
    for (line, status) in [
        ("POST /simple/lib/", 405),
        ("GET /pool/lib-1.0.zip", 404),
        ("GET /simple/../pool/lib-1.0.zip", 404),
        ("GET /simple/../", 400),
        ("GET /simple/lib%3Fsmuggled/", 400),
        ("GET /files/lib/..%2F..%2Fpool%2Flib-1.0.zip", 404),
        ("GET /files/lib/lib-2.0.zip", 404),
        ("GET /files/lib/lib-1.0.zip.metadata", 404),
        (&format!("GET {}", index.url("/pool/lib-1.0.zip")), 404),
        (&format!("GET /simple/{}/", "a".repeat(201)), 400),
    ] {
        let mut stream = TcpStream::connect(relay.address).await.unwrap();
        stream
            .write_all(format!("{line} HTTP/1.1\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let head = read_head(&mut stream).await;
        assert!(
            head.starts_with(&format!("HTTP/1.1 {status} ")),
            "{line}: {head}"
        );
    }
    let requests = index.requests();
    assert_eq!(requests.len(), 2, "{requests:?}");
    assert!(!requests.concat().contains("smuggled"), "{requests:?}");
}

#[tokio::test]
async fn credentials_go_only_to_their_own_index() {
    let (index, other_index, storage) = (
        Origin::start().await,
        Origin::start().await,
        Origin::start().await,
    );
    let redirected = publish(&index, "lib", "source");
    index.set_response(
        "/pool/lib-1.0.zip",
        &format!("302 Found\r\nlocation: {}", storage.url("/first")),
        "",
    );
    storage.set_response("/first", "302 Found\r\nlocation: /second", "");
    storage.set_response("/second", "200 OK", "source");
    index.set_response(
        "/simple/linked/",
        HTML,
        format!("<a href='{}'>", storage.url("/linked-1.zip")),
    );
    storage.set_response("/linked-1.zip", "200 OK", "linked");
    index.set_response("/simple/locked/", "401 Unauthorized", "p@ss is wrong");
    let elsewhere = publish(&other_index, "extra", "extra");
    let urls = [
        format!("http://user:p%40ss@{}/simple/", index.address),
        other_index.url("/simple/"),
    ];
    let relay = Relay::start_with(&index, |config| config.settings = build_settings(&urls)).await;

    assert_eq!(relay.fetch_text(&redirected).await, "200 source");
    assert_eq!(
        relay.fetch_text("/files/linked/linked-1.zip").await,
        "200 linked"
    );
    assert_eq!(relay.fetch_text(&elsewhere).await, "200 extra");
    assert_eq!(
        relay.fetch_text("/simple/locked/").await,
        r#"502 {"status":502,"detail":"the package index returned 401 Unauthorized"}"#
    );
    assert!(
        index
            .requests()
            .iter()
            .all(|request| request.contains("authorization: Basic dXNlcjpwQHNz\r\n"))
    );
    let others = [storage.requests(), other_index.requests()]
        .concat()
        .concat();
    assert!(
        !others.contains("authorization") && !others.contains("referer"),
        "{others}"
    );
    for file in relay.list_cached_files().await {
        assert!(!String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains("p%40ss"));
    }
}

#[tokio::test]
async fn later_index_never_replaces_an_earlier_one() {
    let (private, public) = (Origin::start().await, Origin::start().await);
    let both = publish(&private, "both", "private");
    publish(&public, "both", "public");
    private.set_response("/simple/broken/", "503 Unavailable", "");
    let broken = publish(&public, "broken", "public");
    let only_public = publish(&public, "open", "public");
    let relay = Relay::start_with(&private, |config| {
        config.settings = build_settings(&[private.url("/simple/"), public.url("/simple/")])
    })
    .await;

    assert_eq!(relay.fetch_text(&both).await, "200 private");
    assert_eq!(relay.fetch_text(&only_public).await, "200 public");
    assert!(relay.fetch_text(&broken).await.contains("returned 503"));
    assert!(
        relay
            .fetch_text("/simple/unknown/")
            .await
            .starts_with("404")
    );
}

#[tokio::test]
async fn denied_project_is_rejected_even_when_cached() {
    let index = Origin::start().await;
    let [allowed, denied, unlisted] =
        ["acme-good", "acme-bad", "other"].map(|name| publish(&index, name, name));
    let mut relay = Relay::start(&index).await;
    assert_eq!(relay.fetch_text(&denied).await, "200 acme-bad");
    relay.config.allow = vec!["Acme_*".into()];
    relay.config.deny = vec!["*-bad".into()];
    relay.restart().await;

    assert_eq!(relay.fetch_text(&allowed).await, "200 acme-good");
    for path in [&denied, "/simple/ACME._bad/"] {
        assert!(
            relay
                .fetch_text(path)
                .await
                .contains("acme-bad is on the operator's deny list")
        );
    }
    assert!(
        relay
            .fetch_text(&unlisted)
            .await
            .contains("other is not on the operator's allow list")
    );
    assert!(
        relay
            .fetch_text("/files/acme-good/acme-bad-1.0.zip")
            .await
            .starts_with("404")
    );
    assert_eq!(index.count_requests("/simple/other/"), 0);

    for (agent, status, media_type) in [
        ("curl/8", 403, "problem"),
        ("uv/0.9", 422, "problem"),
        ("pip/25", 200, "deny list"),
    ] {
        let request = relay
            .request(Method::GET, "/simple/acme-bad/")
            .header("user-agent", agent);
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), status);
        assert!(
            response.headers()["content-type"]
                .to_str()
                .unwrap()
                .contains(media_type)
        );
    }
}

#[tokio::test]
async fn invalid_index_response_is_reported() {
    let index = Origin::start().await;
    index.set_response("/simple/loop/", "302 Found\r\nlocation: /simple/loop/", "");
    index.set_response("/simple/garbled/", JSON, r#"{"files": "secret"}"#);
    index.set_response("/simple/picture/", "200 OK\r\ncontent-type: image/png", "");
    let relay = Relay::start(&index).await;
    for (project, cause) in [
        ("loop", "redirected more than"),
        ("garbled", "not valid at line 1"),
        ("picture", "neither"),
    ] {
        let formatted = relay.fetch_text(&format!("/simple/{project}/")).await;
        assert!(
            formatted.starts_with("502")
                && formatted.contains(cause)
                && !formatted.contains("secret"),
            "{formatted}"
        );
    }
}

#[tokio::test]
async fn invalid_settings_are_rejected_at_startup() {
    let relay = Relay::start(&Origin::start().await).await;
    let error = |configure: fn(&mut IndexConfig)| {
        let mut config = relay.config.clone();
        configure(&mut config);
        Index::new(config).err().unwrap().to_string()
    };
    assert!(
        error(|config| config.settings.network.https_proxy = Some("http://[".into()))
            .contains("not a valid URL")
    );
    assert!(
        error(|config| config.deny.push("numpy<2".into()))
            .contains("\"numpy<2\" is not a package name")
    );
    assert!(
        error(|config| config.settings.network.ca_bundle = Some("Cargo.toml".into()))
            .contains("no certificate")
    );
}

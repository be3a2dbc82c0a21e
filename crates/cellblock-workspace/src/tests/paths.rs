use std::os::unix::net::UnixListener;
use std::path::Component;

use proptest::prelude::*;
use proptest::sample::select;
use rustix::fs::RenameFlags;

use super::*;

#[test]
fn api_paths_stay_in_the_workspace_and_within_limits() {
    let parsed = |text: &str| FilePath::parse(text).map(|path| path.to_string());
    assert_eq!(parsed("./a//b/").unwrap(), "a/b");
    assert_eq!(parsed("%2e%2e/..a/~").unwrap(), "%2e%2e/..a/~");
    assert_eq!(parsed("/mnt/data//a/b").unwrap(), "a/b");
    assert_eq!(parsed("/home/user").unwrap(), "");
    assert_eq!(parsed("home/user/a").unwrap(), "home/user/a");
    for text in [
        "..",
        "a/../b",
        "/tmp/a",
        "../home2/a",
        "/home/user2",
        "/mnt/data/../data",
    ] {
        assert_fails!(parsed(text), OutsideWorkspace);
    }
    assert_fails!(parsed("a\0b"), InvalidPath);
    assert!(parsed(&"n".repeat(MAX_NAME_BYTES)).is_ok());
    assert_fails!(parsed(&"n".repeat(MAX_NAME_BYTES + 1)), InvalidPath);
    assert!(parsed(&"d/".repeat(MAX_DEPTH)).is_ok());
    assert_fails!(parsed(&"d/".repeat(MAX_DEPTH + 1)), InvalidPath);
    let long = format!("{}/", "n".repeat(127)).repeat(32);
    assert!(parsed(&long).is_ok());
    assert_fails!(parsed(&format!("{long}n")), InvalidPath);
}

#[test]
fn session_paths_resolve_as_in_the_jail() {
    for text in ["a", "~/a", "/home/user/a", "/mnt/data/a", "../user/b/../a"] {
        assert_eq!(path(text).to_jail_path(), "/home/user/a");
    }
    assert_eq!(path("../../tmp/a").to_string(), "/tmp/a");
    assert_eq!(path("~a").to_string(), "~a");
    assert!(path("~").is_root());
    for text in ["/", "..", "/home/user2/a", "/tmpfile", "/tmp/../run"] {
        assert_fails!(FilePath::parse_jail_path(text), OutsideWorkspace);
    }
}

fn generate_path(chunks: &'static [&str]) -> impl Strategy<Value = String> {
    prop::collection::vec(select(chunks), 1..6).prop_map(|chunks| chunks.join("/"))
}

const NAMES: &[&str] = &["..", "..", ".", "a", "sub", "x", "y", "outside", "secret"];

proptest! {
    #![proptest_config(build_proptest_config(500))]

    #[test]
    fn accepted_paths_hold_only_plain_names(text in prop_oneof![
        generate_path(&["", ".", "..", "~", "home", "user", "tmp", "a", "\0", "数"]),
        any::<String>(),
    ]) {
        for parsed in [FilePath::parse(&text), FilePath::parse_jail_path(&text)] {
            let Ok(parsed) = parsed else { continue };
            let mut names = parsed.relative().components();
            prop_assert!(names.all(|name| matches!(name, Component::Normal(_))));
            prop_assert_eq!(path(&parsed.to_jail_path()), parsed);
        }
    }
}

proptest! {
    #![proptest_config(build_proptest_config(200))]

    /// The expected result comes from `openat2` with `RESOLVE_BENEATH`.
    #[test]
    fn symlinks_resolve_as_with_openat2(
        x in generate_path(NAMES),
        y in generate_path(NAMES),
        start in select(&["x", "x/a", "sub/y", "sub/y/a", "sub/y/secret"][..]),
    ) {
        let fixture = Fixture::new();
        fixture.write("a", "top");
        fixture.write("sub/a", "below");
        fixture.link("x", x);
        fixture.link("sub/y", y);
        let (home, resolve_flags) = (open_descriptor(&fixture.home("")), rustix::fs::ResolveFlags::BENEATH);
        let open = || rustix::fs::openat2(&home, start, OFlags::CLOEXEC, Mode::empty(), resolve_flags);
        // `openat2` fails with `EAGAIN` if any rename happens concurrently.
        let expected = std::iter::repeat_with(open)
            .find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))
            .and_then(|opened| std::io::read_to_string(File::from(opened.ok()?)).ok());
        prop_assert_eq!(block_on(fixture.download(start)).ok(), expected);
        let _ = block_on(fixture.upload(start, "new"));
        fixture.assert_outside_untouched();
    }
}

#[tokio::test]
async fn links_work_inside_the_workspace_only() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    fixture.write("real/secret", "mine");
    for (name, target) in [
        ("r", "real/../real"),
        ("h", "/home/user/real"),
        ("m", "/mnt/data/r"),
    ] {
        fixture.link(name, target);
        assert_eq!(
            fixture.download(&format!("{name}/secret")).await.unwrap(),
            "mine"
        );
        fixture.upload(&format!("{name}/new"), name).await.unwrap();
        assert_eq!(fixture.download("real/new").await.unwrap(), name);
    }
    fixture.link("absolute", fixture.outside());
    fixture.link("relative", "../../outside");
    fixture.link("through", "/home/user/../../outside");
    fixture.link("sibling", "/home/user2");
    fixture.link("temporary", "/tmp");
    for name in ["absolute", "relative", "through", "sibling", "temporary"] {
        let (link, secret) = (path(name), format!("{name}/secret"));
        assert_fails!(fixture.download(&secret).await, OutsideWorkspace);
        assert_fails!(fixture.upload(&secret, "x").await, OutsideWorkspace);
        assert_fails!(fixture.upload(name, "x").await, OutsideWorkspace);
        assert_fails!(fixture.read_archive(name).await, OutsideWorkspace);
        assert_fails!(storage.remove(&path(&secret)).await, OutsideWorkspace);
        assert_fails!(storage.stat(&path(&secret)).await, OutsideWorkspace);
        assert_fails!(
            storage.rename(&path(&secret), &path("a")).await,
            OutsideWorkspace
        );
        assert_fails!(
            storage.rename(&path("real"), &path(&secret)).await,
            OutsideWorkspace
        );
        assert_fails!(
            storage.create_directory(&path(&secret)).await,
            OutsideWorkspace
        );
        assert_fails!(storage.list_entries(&link, 1).await, OutsideWorkspace);
        assert_fails!(storage.watch(&link, true).await, OutsideWorkspace);
        assert_fails!(
            storage.list_files(Some(link.clone()), None, 9).await,
            OutsideWorkspace
        );
        assert_eq!(fixture.list_paths().await, ["real/new", "real/secret"]);
        storage.remove(&link).await.unwrap();
    }
    fixture.link("loop", "loop");
    assert_fails!(fixture.download("loop").await, InvalidPath);
    fixture.assert_outside_untouched();
}

#[tokio::test]
async fn special_files_are_rejected_without_blocking() {
    let fixture = Fixture::new();
    fixture.fifo("fifo");
    let _listener = UnixListener::bind(fixture.home("socket")).unwrap();
    fixture.write("file", "text");
    for name in ["fifo", "socket"] {
        assert_fails!(fixture.download(name).await, NotAFile);
        assert_fails!(fixture.upload(name, "x").await, NotAFile);
        assert_fails!(
            fixture.upload(&format!("{name}/a"), "x").await,
            NotADirectory
        );
    }
    assert_eq!(fixture.download("file").await.unwrap(), "text");
    assert_eq!(fixture.list_paths().await, ["file"]);
    assert_eq!(fixture.read_archive("").await.unwrap().len(), 1);
}

#[tokio::test]
async fn directory_replaced_by_a_symlink_during_an_upload_is_rejected() {
    let fixture = Fixture::new();
    fixture.write("out/secret", "mine");
    let mut upload = fixture
        .storage
        .start_upload(&path("out/secret"), None)
        .await
        .unwrap();
    upload.write("new".into()).await.unwrap();
    fixture.rename("out", "moved");
    fixture.link("out", fixture.outside());
    assert_fails!(upload.commit().await, OutsideWorkspace);
    fixture.assert_outside_untouched();
}

#[test]
fn concurrent_symlink_swaps_never_escape_the_workspace() {
    let fixture = Fixture::new();
    fixture.write("swapped/secret", "mine");
    fixture.link("spare", fixture.outside());
    let home = open_descriptor(&fixture.home(""));
    let transfers = async {
        let (mut served, mut rejected) = (0, 0);
        while served < 40 || rejected < 40 {
            let _ = fixture.upload("swapped/secret", "mine").await;
            let _ = fixture.storage.remove(&path("swapped/secret")).await;
            let _ = fixture.upload("swapped/secret", "mine").await;
            match fixture.download("swapped/secret").await {
                Ok(text) => {
                    assert_eq!(text, "mine");
                    served += 1;
                }
                Err(Error::OutsideWorkspace(_)) => rejected += 1,
                Err(error) => assert!(matches!(error, Error::NotFound(_)), "{error}"),
            }
            let entries = fixture.read_archive("").await.unwrap();
            assert!(entries.iter().all(|(_, bytes)| bytes != SECRET.as_bytes()));
        }
    };
    std::thread::scope(|scope| {
        let transfers = scope.spawn(|| block_on(transfers));
        while !transfers.is_finished() {
            let exchange = RenameFlags::EXCHANGE;
            rustix::fs::renameat_with(&home, "swapped", &home, "spare", exchange).unwrap();
        }
    });
    fixture.assert_outside_untouched();
}

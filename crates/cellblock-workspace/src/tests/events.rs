use std::pin::pin;

use futures_util::{Stream, StreamExt};

use super::FileEventKind::{Chmod, Create, Remove, Rename, Write};
use super::*;

async fn assert_events(
    events: &mut (impl Stream<Item = Result<FileEvent>> + Unpin),
    expected: &[(&str, FileEventKind)],
) {
    for &(path, kind) in expected {
        let event = events.next().await.unwrap().unwrap();
        assert_eq!((&*event.path, event.kind), (path, kind));
    }
}

#[tokio::test]
async fn watch_reports_each_event_until_its_directory_is_removed() {
    let fixture = Fixture::new();
    fixture.write("watched/sub/old", "x");
    let mut events = pin!(
        fixture
            .storage
            .watch(&path("watched"), false)
            .await
            .unwrap()
    );
    fixture.write("watched/sub/unseen", "x");
    fixture.upload("watched/a", "x").await.unwrap();
    fixture.chmod("watched/a", 0o600);
    fixture.rename("watched/a", "watched/b");
    fixture.storage.remove(&path("watched")).await.unwrap();
    assert_events(
        &mut events,
        &[("a", Create), ("a", Write), ("a", Chmod), ("a", Rename)],
    )
    .await;
    assert_events(
        &mut events,
        &[("b", Create), ("b", Remove), ("sub", Remove)],
    )
    .await;
    assert!(events.next().await.is_none());
}

#[tokio::test]
async fn a_recursive_watch_follows_new_and_moved_directories() {
    let fixture = Fixture::new();
    let mut events = pin!(fixture.storage.watch(&path(""), true).await.unwrap());
    fixture.write("a/b/c", "x");
    assert_events(
        &mut events,
        &[
            ("a", Create),
            ("a/b", Create),
            ("a/b/c", Create),
            ("a/b/c", Write),
        ],
    )
    .await;
    fixture.rename("a/b", "d");
    assert_events(
        &mut events,
        &[
            ("a/b", Rename),
            ("d", Create),
            ("d/c", Create),
            ("d/c", Write),
        ],
    )
    .await;
    fs::remove_file(fixture.home("d/c")).unwrap();
    assert_events(&mut events, &[("d/c", Remove)]).await;
}

#[tokio::test]
async fn watches_per_session_are_limited() {
    let (fixture, root) = (Fixture::new(), FilePath::root());
    let mut watches = Vec::new();
    for _ in 0..MAX_WATCHES_PER_SESSION {
        watches.push(fixture.storage.watch(&root, false).await.unwrap());
    }
    assert_fails!(fixture.storage.watch(&root, false).await, Busy);
    watches.pop();
    assert!(fixture.storage.watch(&root, false).await.is_ok());
}

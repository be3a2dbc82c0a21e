use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;

use super::Change::{Created, Deleted, Modified};
use super::*;

async fn track_changes(tracker: &Tracker, cell: impl FnOnce()) -> Vec<(String, Change)> {
    let mark = tracker.start_interval().await;
    cell();
    summarize_changes(tracker.collect_changes(mark).await)
}

fn summarize_changes(changes: Changes) -> Vec<(String, Change)> {
    assert_eq!(changes.omitted, 0);
    let files = changes.files.into_iter();
    files.map(|file| (file.path, file.change)).collect()
}

fn to_owned_changes(changes: &[(&str, Change)]) -> Vec<(String, Change)> {
    let owned = |&(path, change): &(&str, Change)| (path.to_owned(), change);
    changes.iter().map(owned).collect()
}

fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    futures_util::FutureExt::now_or_never(future)
}

#[tokio::test]
async fn net_changes_of_a_cell_are_reported() {
    let fixture = Fixture::new();
    fixture.write("untouched", "x");
    let tracker = Watcher::start().track(&fixture.storage).await;
    let write = || fixture.write("out/r.csv", "1");
    assert_eq!(
        track_changes(&tracker, write).await,
        to_owned_changes(&[("out/r.csv", Created)])
    );
    assert_eq!(
        track_changes(&tracker, write).await,
        to_owned_changes(&[("out/r.csv", Modified)])
    );

    let make_untracked_changes = || {
        fixture.write("scratch", "x");
        fs::remove_file(fixture.home("scratch")).unwrap();
        fixture.write("out/__pycache__/a.pyc", "x");
        fixture.write(".cache/a", "x");
        fixture.link("link", fixture.outside());
        fixture.fifo("fifo");
        fixture.chmod("untouched", 0o600);
    };
    assert_eq!(track_changes(&tracker, make_untracked_changes).await, []);

    let renamed = track_changes(&tracker, || fixture.rename("out", "kept")).await;
    assert_eq!(
        renamed,
        to_owned_changes(&[("kept/r.csv", Created), ("out/r.csv", Deleted)])
    );
    let rewritten = track_changes(&tracker, || fixture.write("kept/r.csv", "2")).await;
    assert_eq!(rewritten, to_owned_changes(&[("kept/r.csv", Modified)]));

    fixture.upload("between", "cells").await.unwrap();
    assert_eq!(track_changes(&tracker, || ()).await, []);
    let mark = poll_once(tracker.start_interval()).unwrap();
    assert_eq!(
        poll_once(tracker.collect_changes(mark)),
        Some(Changes::default())
    );
}

#[tokio::test]
async fn marks_overlap() {
    let fixture = Fixture::new();
    let tracker = Watcher::start().track(&fixture.storage).await;
    let outer = tracker.start_interval().await;
    fixture.write("a", "1");
    fixture.write("b", "1");
    let inner = track_changes(&tracker, || {
        fixture.write("a", "2");
        fs::remove_file(fixture.home("b")).unwrap();
    });
    assert_eq!(
        inner.await,
        to_owned_changes(&[("a", Modified), ("b", Deleted)])
    );
    assert_eq!(
        summarize_changes(tracker.collect_changes(outer).await),
        to_owned_changes(&[("a", Created)])
    );
}

#[tokio::test]
async fn a_newer_tracker_outlives_the_older_one() {
    let (fixture, watcher) = (Fixture::new(), Watcher::start());
    let older = watcher.track(&fixture.storage).await;
    let newer = watcher.track(&fixture.storage).await;
    drop(older);
    let changes = track_changes(&newer, || fixture.write("a", "1")).await;
    assert_eq!(changes, to_owned_changes(&[("a", Created)]));
}

#[tokio::test]
async fn an_overflow_loses_nothing_and_the_report_is_capped() {
    // Nothing reads this queue during the writes, so it overflows.
    let watcher = Watcher::without_reader_thread(8192);
    let (noisy, quiet) = (Fixture::new(), Fixture::new());
    quiet.write("sub/a", "1");
    fs::create_dir(noisy.home("many")).unwrap();
    let noisy_tracker = watcher.track(&noisy.storage).await;
    let quiet_tracker = watcher.track(&quiet.storage).await;
    let (noisy_mark, quiet_mark) = (
        noisy_tracker.start_interval().await,
        quiet_tracker.start_interval().await,
    );
    (0..6000).for_each(|number| noisy.write(format!("many/{number}"), "x"));
    noisy.write("report", "x");
    quiet.write("sub/a", "2");

    let changes = summarize_changes(quiet_tracker.collect_changes(quiet_mark).await);
    assert_eq!(changes, to_owned_changes(&[("sub/a", Modified)]));
    let Changes { files, omitted } = noisy_tracker.collect_changes(noisy_mark).await;
    assert_eq!((files.len(), omitted), (MAX_CHANGES, 6001 - MAX_CHANGES));
    assert_eq!(files.last().unwrap().path, "report");
}

#[tokio::test]
async fn watch_limit_of_one_session_does_not_affect_another() {
    let watcher = Watcher::without_reader_thread(400);
    let (large, small) = (Fixture::new(), Fixture::new());
    (0..300).for_each(|number| large.write(format!("{number}/a"), "1"));
    large.create_nested_directories(2 * MAX_DEPTH);
    small.write("sub/a", "1");
    let large_tracker = watcher.track(&large.storage).await;
    let small_tracker = watcher.track(&small.storage).await;
    assert!(poll_once(small_tracker.start_interval()).is_some());
    let changes = track_changes(&large_tracker, || large.write("99/a", "2")).await;
    assert_eq!(changes, to_owned_changes(&[("99/a", Modified)]));
}

#[derive(Clone, Debug)]
enum Action {
    Write(String),
    Remove(String),
    Rename(String, String),
}

fn generate_actions() -> impl Strategy<Value = Vec<Action>> {
    let path = || {
        prop::collection::vec(select(&["a", "b", "c"][..]), 1..4).prop_map(|names| names.join("/"))
    };
    let action = prop_oneof![
        2 => path().prop_map(Action::Write),
        1 => path().prop_map(Action::Remove),
        3 => (path(), path()).prop_map(|(from, to)| Action::Rename(from, to)),
    ];
    prop::collection::vec(action, 1..12)
}

async fn read_contents(fixture: &Fixture) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| (name.clone(), fs::read(fixture.home(name)).unwrap());
    fixture.list_paths().await.into_iter().map(read).collect()
}

async fn compare_with_full_reads(cells: Vec<Vec<Action>>, is_watch_limit_reached: bool) {
    let fixture = Fixture::new();
    if is_watch_limit_reached {
        (0..40).for_each(|number| fs::create_dir(fixture.home(number.to_string())).unwrap());
    }
    let tracker = Watcher::without_reader_thread(0)
        .track(&fixture.storage)
        .await;
    let mut writes = 1000;
    for cell in cells {
        let before = read_contents(&fixture).await;
        let mark = tracker.start_interval().await;
        // Many of these fail, as they would in a cell.
        for action in cell {
            writes += 1;
            match action {
                Action::Write(name) => {
                    let _ = fs::create_dir_all(fixture.home(&name).parent().unwrap());
                    let _ = fs::write(fixture.home(name), writes.to_string());
                }
                Action::Remove(name) => remove_tree(&fixture.home(name)).unwrap(),
                Action::Rename(from, to) => _ = fs::rename(fixture.home(from), fixture.home(to)),
            }
        }
        let mut reported =
            BTreeMap::from_iter(summarize_changes(tracker.collect_changes(mark).await));
        let after = read_contents(&fixture).await;
        let mut names: Vec<_> = before.keys().chain(after.keys()).collect();
        names.sort();
        names.dedup();
        for name in names {
            let change = reported.remove(name);
            match (before.get(name), after.get(name)) {
                (None, _) => assert_eq!(change, Some(Created)),
                (_, None) => assert_eq!(change, Some(Deleted)),
                (old, new) if old != new => assert_eq!(change, Some(Modified)),
                // A file that was moved away and back may count as modified.
                _ => assert!(matches!(change, None | Some(Modified))),
            }
        }
        assert_eq!(reported, BTreeMap::new());
    }
}

proptest! {
    #![proptest_config(build_proptest_config(60))]

    #[test]
    fn reports_match_the_difference_between_full_reads(
        cells in prop::collection::vec(generate_actions(), 1..8),
        is_watch_limit_reached in prop::bool::weighted(0.25),
    ) {
        block_on(compare_with_full_reads(cells, is_watch_limit_reached));
    }
}

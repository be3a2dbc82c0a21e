use std::sync::Arc;

use futures_util::FutureExt;

use crate::output::{Entry, Event, EventLog, Follower};

fn build_log(max_bytes: usize, events: usize) -> Arc<EventLog> {
    let log = Arc::new(EventLog::new(max_bytes));
    for _ in 0..events {
        log.push(Event::Stdout {
            text: "x".repeat(10_000),
        });
    }
    log
}

/// Each event's id, and each gap as a negative number.
async fn read_ids(mut follower: Follower) -> Vec<i64> {
    let mut entries = Vec::new();
    while let Some(entry) = follower.next().await {
        entries.push(match entry {
            Entry::Event { id, .. } => id as i64,
            Entry::Gap { missed } => -(missed as i64),
        });
    }
    entries
}

#[tokio::test]
async fn a_late_reader_gets_what_fits_and_a_gap_for_the_rest() {
    let log = build_log(35_000, 10);
    log.close();
    assert!(log.bytes() <= 35_000);
    assert_eq!(read_ids(log.follow(None)).await, [-7, 8, 9, 10]);
    assert_eq!(read_ids(log.follow(Some(7))).await, [8, 9, 10]);
    assert!(read_ids(log.follow(Some(u64::MAX))).await.is_empty());
}

#[tokio::test]
async fn the_newest_event_is_never_evicted() {
    let log = build_log(1, 2);
    log.close();
    assert_eq!(read_ids(log.follow(None)).await, [-1, 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_live_reader_gets_everything_in_order() {
    let log = build_log(8 << 20, 0);
    let mut follower = log.follow(None);
    assert!(follower.next().now_or_never().is_none());
    let reading = tokio::spawn(read_ids(follower));
    for _ in 0..20_000 {
        log.push(Event::Clear { wait: true });
    }
    log.close();
    assert_eq!(reading.await.unwrap(), (1..=20_000).collect::<Vec<_>>());
}

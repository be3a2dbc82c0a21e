use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::FutureExt;

use super::*;

async fn start_watch(fixture: &Fixture, reserve: u64, unlinked: &Arc<AtomicU64>) -> DiskWatch {
    let guard = DiskGuard::start(&fixture.root, reserve).unwrap();
    let unlinked = Arc::clone(unlinked);
    let unlinked = move || std::future::ready(unlinked.load(Relaxed)).boxed();
    let watch = guard.watch(Arc::clone(&fixture.storage), unlinked);
    assert_eq!(watch.check().await, None);
    watch
}

#[tokio::test]
async fn usage_counts_blocks_wherever_they_are() {
    let fixture = Fixture::new();
    let empty = fixture.storage.measure_usage().await.unwrap();
    fixture.write("locked/a", generate_random_bytes(MIB));
    fs::hard_link(fixture.home("locked/a"), fixture.home("same")).unwrap();
    fixture.chmod("locked", 0);
    fixture.write("../venv/upper/b", generate_random_bytes(MIB));
    fixture.write("../tmp/c", generate_random_bytes(MIB));
    File::create(fixture.home("sparse"))
        .unwrap()
        .set_len(1 << 30)
        .unwrap();
    let added = fixture
        .storage
        .measure_usage()
        .await
        .unwrap()
        .saturating_sub(empty);
    assert_eq!((added.bytes / MIB, added.inodes), (3, 8));
    assert_eq!(compute_inode_quota(4096 * MIB), 262_144);
}

#[tokio::test]
async fn uploads_share_the_quota() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    storage.set_quota(5 * MIB);
    assert_fails!(
        storage.start_upload(&path("a"), Some(u64::MAX)).await,
        QuotaExceeded
    );
    assert_fails!(
        fixture.upload("a", generate_random_bytes(6 * MIB)).await,
        QuotaExceeded
    );

    let first = storage
        .start_upload(&path("a"), Some(3 * MIB))
        .await
        .unwrap();
    assert_fails!(
        fixture.upload("b", generate_random_bytes(3 * MIB)).await,
        QuotaExceeded
    );
    drop(first);
    fixture
        .upload("b", generate_random_bytes(3 * MIB))
        .await
        .unwrap();
    assert_fails!(
        fixture.upload("c", generate_random_bytes(3 * MIB)).await,
        QuotaExceeded
    );
    storage.remove(&path("b")).await.unwrap();
    fixture
        .upload("c", generate_random_bytes(3 * MIB))
        .await
        .unwrap();
    assert_eq!(fixture.list_paths().await, ["c"]);
}

#[tokio::test]
async fn a_session_over_its_quota_may_shrink_but_not_grow() {
    let fixture = Fixture::new();
    fixture.storage.set_quota(MIB);
    fixture.write("a", generate_random_bytes(2 * MIB));
    let watch = start_watch(&fixture, 0, &Arc::default()).await;
    fixture.write("b", generate_random_bytes(2 * MIB));
    let violation = watch.wait_for_violation().await;
    assert!(matches!(
        violation,
        QuotaViolation::Bytes { limit: MIB, .. }
    ));
    assert!(violation.to_string().contains("disk limit of 1 MiB"));

    // Everything written so far is tolerated, however much of it the first report saw.
    assert_eq!(watch.check().await, None);
    fs::remove_file(fixture.home("a")).unwrap();
    assert_eq!(watch.check().await, None);
    fixture.write("c", generate_random_bytes(3 * MIB));
    assert!(matches!(
        watch.wait_for_violation().await,
        QuotaViolation::Bytes { .. }
    ));
}

#[tokio::test]
async fn deleted_files_and_inodes_count() {
    let (fixture, unlinked) = (Fixture::new(), Arc::default());
    fixture.storage.set_quota(4 * MIB);
    let watch = start_watch(&fixture, 0, &unlinked).await;
    unlinked.store(5 * MIB, Relaxed);
    assert!(matches!(
        watch.wait_for_violation().await,
        QuotaViolation::Bytes { .. }
    ));
    unlinked.store(0, Relaxed);
    assert_eq!(watch.check().await, None);
    (0..compute_inode_quota(4 * MIB)).for_each(|number| fixture.write(number.to_string(), ""));
    assert!(matches!(
        watch.wait_for_violation().await,
        QuotaViolation::Inodes { .. }
    ));
    assert_fails!(
        fixture.storage.create_directory(&path("a")).await,
        QuotaExceeded
    );
}

#[tokio::test]
async fn the_reserve_stops_uploads_and_growth() {
    let fixture = Fixture::new();
    fixture.upload("a", "x").await.unwrap();
    assert!(
        DiskGuard::start(&fixture.root, 0)
            .unwrap()
            .has_capacity(MIB)
    );
    assert!(
        !DiskGuard::start(&fixture.root, u64::MAX)
            .unwrap()
            .has_capacity(0)
    );

    let watch = start_watch(&fixture, u64::MAX, &Arc::default()).await;
    assert_fails!(fixture.upload("b", "x").await, QuotaExceeded);
    assert_eq!(watch.check().await, None);
    fixture.write("b", generate_random_bytes(MIB));
    assert_eq!(watch.wait_for_violation().await, QuotaViolation::Reserve);
}

#[tokio::test]
async fn a_file_deleted_during_a_measurement_counts_once() {
    let fixture = Fixture::new();
    fixture.storage.set_quota(MIB);
    fixture.write("kept", generate_random_bytes(2 * MIB));
    fixture.write("doomed", generate_random_bytes(2 * MIB));
    // The second measurement finds the file just deleted, and still open.
    let (deleted, measurements) = (fixture.home("doomed"), AtomicU64::new(0));
    let unlinked = move || {
        let is_deleted = measurements.fetch_add(1, Relaxed) == 1;
        if is_deleted {
            fs::remove_file(&deleted).unwrap();
        }
        std::future::ready(if is_deleted { 2 * MIB } else { 0 }).boxed()
    };
    let guard = DiskGuard::start(&fixture.root, 0).unwrap();
    let watch = guard.watch(Arc::clone(&fixture.storage), unlinked);
    assert_eq!(watch.check().await, None);
    assert_eq!(watch.check().await, None);
    assert!(!fixture.home("doomed").exists());
}

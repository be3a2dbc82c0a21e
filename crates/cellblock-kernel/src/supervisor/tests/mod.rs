//! Tests of the supervisor against a scripted kernel.

mod scripted_host;
mod scripted_kernel;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cellblock_model::ErrorKind;
use cellblock_model::notice::NoticeCode;
use cellblock_model::redaction::Redactor;
use cellblock_model::settings::PYTHON_KERNEL;
use cellblock_model::status::{Status, Variables};
use serde_json::Map;

use self::scripted_host::ScriptedHost;
use super::{CellJob, CellObserver, Keep, PendingNotices, SupervisorHandle};
use crate::MAIN_KERNEL;
use crate::connection::{KernelJail, KernelProcess, SIGKILL};
use crate::execution::{Execution, Report};
use crate::host::{KernelHost, KernelInfo};
use crate::output::{Entry, Event};

const QUEUE_CAPACITY: usize = 2;

struct NullObserver;

impl CellObserver for NullObserver {
    fn record_result(&self, _: &Report) {}
    fn store_result(&self, _: &Report) {}
}

struct Fixture {
    host: Arc<ScriptedHost>,
    handle: Arc<SupervisorHandle>,
}

impl Fixture {
    fn new() -> Self {
        Self::with_host(ScriptedHost::new(true))
    }

    fn with_host(host: Arc<ScriptedHost>) -> Self {
        let (info, notices) = (
            KernelInfo::new_main(PYTHON_KERNEL),
            PendingNotices::default(),
        );
        let handle = SupervisorHandle::spawn(host.clone(), info, None, notices, QUEUE_CAPACITY);
        Self { host, handle }
    }

    fn submit(&self, code: &str, customize: impl FnOnce(&mut CellJob)) -> Arc<Execution> {
        let report = Report::new_queued(MAIN_KERNEL, code, &Map::new(), None, None);
        let execution = Execution::new(report, 1024, Arc::default());
        let mut job = CellJob {
            execution: execution.clone(),
            code: code.into(),
            timeout: None,
            keep: Keep::Always,
            env: Default::default(),
            adapter: None,
            frontend_request: None,
            observer: Box::new(NullObserver),
        };
        customize(&mut job);
        self.handle.submit_cell(job).unwrap();
        execution
    }

    async fn run_cell(&self, code: &str) -> Arc<Report> {
        self.submit(code, |_| {}).wait().await
    }

    /// Returns once the kernel is executing `code`.
    async fn start_cell(&self, code: &str) -> Arc<Execution> {
        let execution = self.submit(&format!("print started; {code}"), |_| {});
        let mut events = execution.follow(None);
        while let Some(Entry::Event { event, .. }) = events.next().await
            && !matches!(*event, Event::Stdout { .. })
        {}
        execution
    }

    async fn read_value(&self) -> String {
        self.run_cell("get").await.outputs.stdout()
    }

    /// Returns once the checkpoint that follows the last cell has been taken.
    async fn wait_until_idle(&self) {
        drop(self.handle.acquire().await.unwrap());
    }

    async fn hibernate(&self) {
        let mut guard = self.handle.acquire().await.unwrap();
        assert!(guard.save_for_hibernation().await.unwrap().is_empty());
        guard.hibernate(None).await;
        assert!(!guard.is_running());
    }

    fn count_live_processes(&self) -> usize {
        let processes = self.host.jail.processes.lock();
        processes
            .values()
            .filter(|process| process.is_alive())
            .count()
    }
}

fn get_outcome(report: &Report) -> (Status, Variables) {
    (report.status, report.variables)
}

fn list_notice_codes(report: &Report) -> Vec<NoticeCode> {
    report
        .notices
        .iter()
        .map(|notice| notice.code.clone())
        .collect()
}

#[tokio::test]
async fn cells_run_in_order_on_one_kernel() {
    let fixture = Fixture::new();
    let first = fixture.submit("set 7", |_| {});
    let second = fixture.run_cell("get").await;
    assert_eq!(
        get_outcome(&*first.wait().await),
        (Status::Ok, Variables::Kept)
    );
    assert_eq!(
        (&*second.outputs.stdout(), second.execution_count),
        ("7", Some(2))
    );
    assert_eq!(fixture.host.launch_count.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn the_checkpoint_is_thawed_after_a_crash() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1").await;
    let report = fixture.run_cell("set 2; print before; crash").await;
    assert_eq!(
        get_outcome(&report),
        (Status::Crashed, Variables::RolledBack)
    );
    assert_eq!(report.outputs.stdout(), "before");
    assert_eq!(fixture.read_value().await, "1");
    assert_eq!(fixture.host.launch_count.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_crash_without_checkpoints_loses_the_variables() {
    let fixture = Fixture::with_host(ScriptedHost::new(false));
    fixture.run_cell("set 1").await;
    let report = fixture.run_cell("crash").await;
    assert_eq!(get_outcome(&report), (Status::Crashed, Variables::Lost));
    assert_eq!(list_notice_codes(&report), [NoticeCode::VariablesLost]);
    assert_eq!(fixture.read_value().await, "0");
}

#[tokio::test]
async fn a_timeout_interrupts_the_cell_and_kills_a_kernel_that_ignores_it() {
    let fixture = Fixture::new();
    let set_timeout = |job: &mut CellJob| job.timeout = Some(Duration::from_millis(20));
    let report = fixture.submit("set 1; sleep", set_timeout).wait().await;
    assert_eq!(get_outcome(&report), (Status::Timeout, Variables::Kept));
    let report = fixture.submit("set 2; hang", set_timeout).wait().await;
    assert_eq!(
        get_outcome(&report),
        (Status::Timeout, Variables::RolledBack)
    );
    assert_eq!(fixture.read_value().await, "1");
}

#[tokio::test]
async fn keep_decides_whether_a_cell_is_rolled_back() {
    for (keep, code, expected_value) in [
        (Keep::Always, "set 2; raise", "2"),
        (Keep::OnSuccess, "set 2; raise", "1"),
        (Keep::OnSuccess, "set 2", "2"),
        (Keep::Never, "set 2", "1"),
    ] {
        let fixture = Fixture::new();
        fixture.run_cell("set 1").await;
        fixture.submit(code, |job| job.keep = keep).wait().await;
        assert_eq!(
            fixture.read_value().await,
            expected_value,
            "{keep:?}: {code}"
        );
    }
}

#[tokio::test]
async fn only_the_last_cell_can_be_undone_and_only_once() {
    let fixture = Fixture::new();
    let (first, last) = (
        fixture.run_cell("set 1").await,
        fixture.run_cell("set 2").await,
    );
    let mut guard = fixture.handle.acquire().await.unwrap();
    assert!(guard.undo(Some(&first.id)).await.is_err());
    let (undone_id, recovered) = guard.undo(Some(&last.id)).await.unwrap();
    assert_eq!(
        (&undone_id, recovered.variables),
        (&last.id, Variables::RolledBack)
    );
    assert!(guard.undo(None).await.is_err());
    drop(guard);
    assert_eq!(fixture.read_value().await, "1");
}

#[tokio::test]
async fn a_kernel_that_dies_while_idle_is_replaced() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1").await;
    fixture.wait_until_idle().await;
    fixture.host.jail.processes.lock()[&0].signal(SIGKILL);
    fixture.host.kernel_replaced.notified().await;
    let report = fixture.run_cell("get").await;
    assert_eq!(
        (&*report.outputs.stdout(), report.variables),
        ("1", Variables::Kept)
    );
    assert_eq!(
        list_notice_codes(&report),
        [NoticeCode::KernelReplaced, NoticeCode::RolledBack]
    );
}

#[tokio::test]
async fn a_crash_before_the_checkpoint_is_reported_as_the_loss_of_the_last_cell() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1").await;
    fixture.run_cell("set 2; crash_at_checkpoint").await;
    let report = fixture.run_cell("get").await;
    assert_eq!(
        (&*report.outputs.stdout(), report.variables),
        ("1", Variables::Restored)
    );
    assert_eq!(list_notice_codes(&report), [NoticeCode::KernelReplaced]);
}

#[tokio::test]
async fn a_killed_checkpoint_is_retaken_before_the_next_cell() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1").await;
    fixture.wait_until_idle().await;
    for process in fixture.host.jail.checkpoint_processes().lock().values() {
        process.signal(SIGKILL);
    }
    assert_eq!(
        fixture.run_cell("crash").await.variables,
        Variables::RolledBack
    );
    assert_eq!(fixture.read_value().await, "1");
}

#[tokio::test]
async fn hibernation_ends_every_process_and_falls_back_to_a_pickle() {
    let fixture = Fixture::new();
    fixture.run_cell("set 5").await;
    fixture.hibernate().await;
    assert_eq!(fixture.count_live_processes(), 0);
    let report = fixture.run_cell("get").await;
    assert_eq!(
        (&*report.outputs.stdout(), report.variables),
        ("5", Variables::Restored)
    );
    assert_eq!(
        list_notice_codes(&report),
        [NoticeCode::Woken, NoticeCode::Restored]
    );
    let files = fixture.host.get_state_files(MAIN_KERNEL).pickle;
    assert_eq!(files.find_newest(), Some(&*files.stale));
}

#[tokio::test]
async fn a_snapshot_that_does_not_load_is_kept_as_a_backup() {
    let fixture = Fixture::new();
    let files = fixture.host.get_state_files(MAIN_KERNEL).pickle;
    std::fs::write(&files.current, "corrupt").unwrap();
    let report = fixture.run_cell("get").await;
    assert_eq!(get_outcome(&report), (Status::Ok, Variables::Lost));
    assert_eq!(
        list_notice_codes(&report),
        [NoticeCode::VariablesLost, NoticeCode::SnapshotSetAside]
    );
    assert_eq!(files.find_newest(), None);
    assert_eq!(std::fs::read_to_string(&files.backup).unwrap(), "corrupt");
}

#[tokio::test]
async fn a_corrupt_image_is_kept_and_the_pickle_is_used() {
    let fixture = Fixture::new();
    let files = fixture.host.get_state_files(MAIN_KERNEL);
    std::fs::create_dir(&files.image.current).unwrap();
    std::fs::write(files.image.current.join("manifest"), "corrupt").unwrap();
    std::fs::write(&files.pickle.current, "7").unwrap();
    let report = fixture.run_cell("get").await;
    assert_eq!(
        (&*report.outputs.stdout(), report.variables),
        ("7", Variables::Restored)
    );
    assert!(report.notices[0].message.contains("the image is corrupt"));
    assert!(files.image.backup.join("manifest").exists());
}

#[tokio::test]
async fn the_checkpoint_is_retaken_if_a_thread_has_run() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1; background").await;
    fixture.run_cell("set 9; crash").await;
    assert_eq!(fixture.read_value().await, "2");
}

#[tokio::test]
async fn a_failed_launch_fails_only_its_own_cell() {
    let fixture = Fixture::new();
    fixture.host.fails_launch.store(true, Ordering::Relaxed);
    let report = fixture.run_cell("get").await;
    assert_eq!(report.outputs.error().unwrap().name, "KernelUnavailable");
    fixture.host.fails_launch.store(false, Ordering::Relaxed);
    assert_eq!(fixture.read_value().await, "0");
}

#[tokio::test]
async fn an_exception_in_a_control_request_leaves_the_kernel_running() {
    let fixture = Fixture::new();
    let mut guard = fixture.handle.acquire().await.unwrap();
    let error = guard.read_variable("missing", 0, 1).await.unwrap_err();
    assert_eq!(
        (error.kind, guard.is_running()),
        (ErrorKind::NotFound, true)
    );
}

#[tokio::test]
async fn a_quota_violation_stops_the_running_cell() {
    let fixture = Fixture::new();
    let execution = fixture.start_cell("sleep").await;
    fixture
        .host
        .jail
        .quota_violations
        .send_replace("over quota".into());
    let report = execution.wait().await;
    assert_eq!(report.outputs.error().unwrap().name, "DiskQuotaExceeded");
}

#[tokio::test]
async fn an_interrupt_does_not_affect_queued_cells() {
    let fixture = Fixture::new();
    let running = fixture.start_cell("sleep").await;
    let queued = fixture.submit("get", |_| {});
    fixture.handle.interrupt();
    assert_eq!(running.wait().await.status, Status::Interrupted);
    assert_eq!(queued.wait().await.status, Status::Ok);
}

#[tokio::test]
async fn closing_cancels_a_full_queue_and_kills_every_process() {
    let fixture = Fixture::new();
    fixture.run_cell("set 1").await;
    let running = fixture.start_cell("hang").await;
    let queued = [(); QUEUE_CAPACITY].map(|()| fixture.submit("get", |_| {}));
    assert_eq!(
        fixture.handle.check_capacity().unwrap_err().kind,
        ErrorKind::AtCapacity
    );

    fixture.handle.close("the test ended");
    fixture.handle.wait_until_closed().await;
    assert_eq!(
        get_outcome(&running.report()),
        (Status::Interrupted, Variables::Lost)
    );
    for execution in queued {
        let report = execution.report();
        assert_eq!(
            (report.status, report.started_at),
            (Status::Interrupted, None)
        );
    }
    assert_eq!(fixture.count_live_processes(), 0);
    assert!(fixture.handle.acquire().await.is_err());
}

#[tokio::test]
async fn buffered_text_is_redacted_and_flushed_when_the_kernel_crashes() {
    let fixture = Fixture::new();
    fixture
        .handle
        .set_redactor(Some(&Redactor::new(["sk-123456"])));
    let report = fixture.run_cell("print sk-12; print 3456,sk-; crash").await;
    assert_eq!(report.outputs.stdout(), "[secret],sk-");
}

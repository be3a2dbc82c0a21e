//! Limits, with the mechanisms available to this host and user. Every workload is bounded.

use cellblock_jail::{Exit, Limits, Mechanism, Storage};
use rustix::fs::{Mode, OFlags};

use crate::fixture::{
    KILLED, LIMITS, MEBIBYTE, TestContext, fork_python, run_python, spawn_python,
};

pub(crate) async fn memory_is_limited(context: &TestContext) {
    let jail = context.create_jail().await;
    let allocation = "data = b'x' * (100 << 20); print('holding'); input()";
    let mut process = spawn_python(&jail, allocation).await;
    assert_eq!(process.read_line().await, "holding");
    let usage = jail.measure_usage().await.unwrap();
    assert!(
        (95..160).contains(&(usage.memory_bytes / MEBIBYTE)),
        "{usage:?}"
    );
    process.write_line("").await;
    assert_eq!(process.wait_for_exit().await, Exit::Code(0));
    assert_eq!(jail.usage().unwrap().oom_kills, 0);

    jail.set_limits(Limits {
        memory_bytes: 64 * MEBIBYTE,
        ..LIMITS
    })
    .await
    .unwrap();
    assert_eq!(
        spawn_python(&jail, allocation).await.wait_for_exit().await,
        KILLED
    );
    assert_eq!(jail.usage().unwrap().oom_kills, 1);
    jail.set_limits(LIMITS).await.unwrap();
    assert_eq!(
        spawn_python(&jail, allocation).await.read_line().await,
        "holding"
    );
}

pub(crate) async fn a_fork_is_not_charged_for_template_memory(context: &TestContext) {
    let template = context
        .start_template("preloaded = b'x' * (100 << 20)")
        .await;
    let jail = context
        .create_jail_with(|spec| spec.limits.memory_bytes = 32 * MEBIBYTE)
        .await;
    let code = "print(preloaded.count(b'x') >> 20); input(); added = b'y' * (80 << 20); input()";
    let mut kernel = fork_python(&jail, &template, code).await;
    assert_eq!(kernel.read_line().await, "100");
    assert!(jail.measure_usage().await.unwrap().memory_bytes < 16 * MEBIBYTE);
    kernel.write_line("").await;
    assert_eq!(kernel.wait_for_exit().await, KILLED);
    assert_eq!(jail.usage().unwrap().oom_kills, 1);

    let fill = "file = open('/dev/shm/allocation', 'wb')\nfor _ in range(60): file.write(bytes(1 << 20))\ninput()";
    assert_eq!(
        fork_python(&jail, &template, fill)
            .await
            .wait_for_exit()
            .await,
        KILLED
    );
}

pub(crate) async fn processes_are_limited(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "children = []\n\
                while input():\n  \
                  try:\n    \
                    for _ in range(20): children.append(subprocess.Popen(['sleep', '100']))\n  \
                  except BlockingIOError: pass\n  \
                  print(len(children))";
    let mut parent = spawn_python(&jail, code).await;
    parent.write_line("more").await;
    assert_eq!(parent.read_line().await, "20");
    assert_eq!(jail.measure_usage().await.unwrap().failed_forks, 0);

    jail.set_limits(Limits {
        processes: 30,
        ..LIMITS
    })
    .await
    .unwrap();
    parent.write_line("more").await;
    let started = parent.read_line().await;
    assert!(jail.measure_usage().await.unwrap().failed_forks > 0);
    if context.jailer.enforcement().processes != Mechanism::Polled {
        assert_eq!(started, "29");
        assert_eq!(jail.usage().unwrap().processes, 30);
        assert_eq!(
            run_python(&jail, "print('still in control')").await,
            "still in control"
        );
    }
}

pub(crate) async fn file_size_follows_the_limit(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "while input():\n  \
                  try: open('file', 'wb').write(bytes(2 << 20)); print('written')\n  \
                  except OSError as error: print(error.strerror)";
    let mut writer = spawn_python(&jail, code).await;
    for (mebibytes, expected_output) in [(1, "File too large"), (128, "written")] {
        jail.set_limits(Limits {
            file_bytes: mebibytes * MEBIBYTE,
            ..LIMITS
        })
        .await
        .unwrap();
        writer.write_line("write").await;
        assert_eq!(writer.read_line().await, expected_output);
    }
}

pub(crate) async fn memory_storage_is_sized_and_not_executable(context: &TestContext) {
    let code = "import shutil\n\
                def print_result(action):\n  \
                  try: action(); print('ok')\n  \
                  except OSError as error: print(error.strerror)\n\
                print_result(lambda: subprocess.run(shutil.copy('/bin/true', '/tmp')))\n\
                print_result(lambda: open('/opt/venv/new', 'w'))\n\
                print_result(lambda: open('half', 'wb').write(bytes(3 << 20)))\n\
                print_result(lambda: open('/var/tmp/half', 'wb').write(bytes(3 << 20)))";
    assert_eq!(
        run_python(&context.create_jail().await, code).await,
        "ok\nok\nok\nok"
    );

    let storage = Storage::Memory {
        bytes: 4 * MEBIBYTE,
        inodes: 64,
    };
    let directory = context.directory.join("small");
    let jail = context
        .create_jail_with(|spec| (spec.directory, spec.storage) = (directory, storage))
        .await;
    assert_eq!(
        run_python(&jail, code).await,
        "Permission denied\nRead-only file system\nok\nNo space left on device"
    );
    rustix::fs::openat(jail.storage(), "home/upload", OFlags::CREATE, Mode::RUSR).unwrap();
    assert_eq!(
        run_python(&jail, "print(sorted(os.listdir()))").await,
        "['half', 'upload']"
    );
    assert!(!context.directory.join("small/storage/home").exists());
}

pub(crate) async fn deleted_files_are_counted(context: &TestContext) {
    let jail = context.create_jail().await;
    let code = "import ctypes\n\
                names = ['open', '/opt/venv/open', '/dev/shm/open', '/tmp/mapped']\n\
                files = [open(name, 'w+b', 0) for name in names]\n\
                for file in files: file.write(bytes(4 << 20))\n\
                ctypes.CDLL(None).mmap(None, 4 << 20, 1, 1, file.fileno(), None); file.close()\n\
                print(); input()\n\
                for name in names: os.unlink(name)\n\
                print(); input()";
    let mut holder = spawn_python(&jail, code).await;
    holder.read_line().await;
    assert_eq!(jail.unlinked_bytes().await, 0);
    holder.write_line("").await;
    holder.read_line().await;
    assert_eq!(jail.unlinked_bytes().await / MEBIBYTE, 12);
}

pub(crate) async fn diagnose_matches_the_enforcement(context: &TestContext) {
    let jail = context.create_jail().await;
    let findings = cellblock_jail::diagnose(context.config.clone()).await;
    assert!(
        findings
            .iter()
            .all(|finding| finding.passed || !finding.required),
        "{findings:#?}"
    );
    let cpu = findings
        .iter()
        .find(|finding| finding.name == "CPU limit")
        .unwrap();
    assert_eq!(
        cpu.passed,
        context.jailer.enforcement().cpu.is_cgroup(),
        "{cpu:?}"
    );
    assert_eq!(cpu.passed, cpu.remedy.is_none());
    assert_eq!(
        run_python(&jail, "print('undisturbed')").await,
        "undisturbed"
    );
}

//! The operations that a jailed process is denied. `containment.py` contains the cases.

use std::fs;
use std::net::TcpListener;

use cellblock_jail::{Jail, JailSpec, Mount};

use crate::fixture::{TestContext, fork_python, run_python};

/// Returns a jail, the script to run in it, and a host listener that must be unreachable.
async fn prepare_jail(context: &TestContext) -> (Jail, String, TcpListener) {
    let (dataset, secret) = (
        context.directory.join("dataset"),
        context.directory.join("secret"),
    );
    fs::create_dir(&dataset).unwrap();
    fs::write(dataset.join("rows"), "1").unwrap();
    fs::write(&secret, "2").unwrap();
    let datasets = vec![Mount {
        source: dataset,
        target: "/data/sales".into(),
    }];
    let jail = context
        .create_jail_with(|spec| spec.datasets = datasets)
        .await;
    fs::write(context.directory.join("jail/snapshots/one"), "3").unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let isolation = context.jailer.isolation();
    let parameters = format!("SECRET, HOST_PORT, ISOLATION = {secret:?}, {port}, '{isolation}'");
    (
        jail,
        format!("{parameters}\n{}", include_str!("containment.py")),
        listener,
    )
}

pub(crate) async fn spawned_processes_are_confined(context: &TestContext) {
    let (jail, script, _listener) = prepare_jail(context).await;
    assert_eq!(run_python(&jail, &script).await, "confined");
    let written = fs::metadata(context.directory.join("jail/storage/home/written")).unwrap();
    assert_ne!(std::os::unix::fs::MetadataExt::uid(&written), 0);
}

pub(crate) async fn forks_are_confined(context: &TestContext) {
    let (jail, script, _listener) = prepare_jail(context).await;
    let template = context
        .start_template("left_open = __import__('os').open('/', 0)")
        .await;
    assert_eq!(
        fork_python(&jail, &template, &script)
            .await
            .read_output()
            .await,
        "confined"
    );
}

pub(crate) async fn bad_mounts_and_names_are_rejected(context: &TestContext) {
    let build_dataset_spec = |source: &str, target: &str| {
        let datasets = vec![Mount {
            source: context.directory.join(source),
            target: target.into(),
        }];
        JailSpec {
            datasets,
            ..context.build_spec("jail")
        }
    };
    let hosts = vec![("a\n1.2.3.4 b".into(), [127, 0, 0, 2].into())];
    for (spec, expected_message) in [
        (
            build_dataset_spec(".", "/data/../etc"),
            "must be below /data",
        ),
        (
            build_dataset_spec("missing", "/data/a"),
            "missing in a jail: No such file",
        ),
        (
            JailSpec {
                hosts,
                ..context.build_spec("jail")
            },
            "expected a hostname",
        ),
    ] {
        let error = context.jailer.create(spec).await.err().unwrap();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
    context
        .jailer
        .create(build_dataset_spec(".", "/data/a"))
        .await
        .unwrap();

    let mounts = vec![Mount {
        source: context.config.scratch_directory.join(".."),
        target: "/srv".into(),
    }];
    let exposing_config = cellblock_jail::HostConfig {
        mounts,
        ..context.config.clone()
    };
    let error = cellblock_jail::Jailer::start(exposing_config)
        .await
        .err()
        .unwrap();
    assert!(error.to_string().contains("every jail can read"), "{error}");
}

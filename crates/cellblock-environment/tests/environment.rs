//! The real environment, in the user's cache. The first run builds it.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use cellblock_environment::{Environment, Options, prepare};

#[tokio::test]
async fn a_script_can_use_the_packages_and_draw_cjk_text() {
    let environment = prepare(Options::default()).await.unwrap();
    let home = tempfile::tempdir().unwrap();
    let temporary = tempfile::tempdir().unwrap();
    let script = r#"
import io, sys, matplotlib.pyplot as plt, pandas as pd
frame = pd.DataFrame({"月": [1, -2]})
assert pd.read_html(io.StringIO(frame.style.to_html()))[0].shape == (2, 2)
assert "月" in frame.to_markdown()
plt.rcParams["font.sans-serif"] = ["SimHei"]
frame.plot(title="月度收入 売上 매출 $x^2$", ylabel="收入").figure.savefig(io.BytesIO())
print(sys.base_prefix)
"#;
    let output = Command::new(environment.virtualenv.join("bin/python"))
        .args(["-c", script])
        .env_clear()
        .env("HOME", home.path())
        .envs(Environment::build_variables(
            &environment.runtime,
            temporary.path(),
        ))
        .output()
        .unwrap();

    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).trim(),
        environment.interpreter.to_str().unwrap()
    );
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
    let site_packages = environment.virtualenv.join(&environment.site_packages);
    assert!(site_packages.join("sympy/__pycache__").is_dir());
    assert!(
        environment
            .runtime
            .join("cellblock_kernel/__pycache__")
            .is_dir()
    );
}

#[tokio::test]
async fn a_second_call_finds_the_same_build() {
    let (first, second) = tokio::join!(prepare(Options::default()), prepare(Options::default()));
    let identity = |environment: Environment| {
        [environment.virtualenv, environment.runtime].map(|path| path.metadata().unwrap().ino())
    };
    assert_eq!(identity(first.unwrap()), identity(second.unwrap()));
}

#[tokio::test]
async fn an_environment_is_reopened_from_its_stored_id() {
    let current = prepare(Options::default()).await.unwrap();
    let stored = serde_json::to_value(current.id()).unwrap();
    let reopened = current
        .reopen(&serde_json::from_value(stored.clone()).unwrap())
        .unwrap();
    assert_eq!(
        (reopened.id(), &reopened.virtualenv),
        (current.id(), &current.virtualenv)
    );

    let entry = current.virtualenv.parent().unwrap();
    let empty = tempfile::tempdir().unwrap();
    for (field, value, expected) in [
        (
            "entry",
            entry.with_file_name("0123"),
            "no longer in the cache",
        ),
        (
            "entry",
            entry.with_file_name(".."),
            "expected an entry of the cache",
        ),
        (
            "entry",
            entry.with_file_name(".lock"),
            "expected an entry of the cache",
        ),
        (
            "entry",
            empty.path().into(),
            "expected an entry of the cache",
        ),
        ("interpreter", empty.path().into(), "standard library"),
        (
            "site_packages",
            "lib/python2.7/site-packages".into(),
            "has no lib/python2.7",
        ),
    ] {
        let mut id = stored.clone();
        id[field] = value.to_str().into();
        let error = current
            .reopen(&serde_json::from_value(id).unwrap())
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

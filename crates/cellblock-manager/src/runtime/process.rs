//! The arguments, environment and standard streams of the processes that the server starts in a jail.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use cellblock_environment::Environment;
use cellblock_jail::{Paths, Stdio};
use tokio::net::unix::pipe;

/// Returns standard streams with an empty stdin, and the read end of their merged stdout and stderr.
pub(crate) fn open_output_pipe() -> io::Result<(pipe::Receiver, Stdio)> {
    let (reader, writer) = io::pipe()?;
    let stdio = Stdio {
        stdin: File::open("/dev/null")?.into(),
        stdout: writer.try_clone()?.into(),
        stderr: writer.into(),
    };
    Ok((pipe::Receiver::from_owned_fd(reader.into())?, stdio))
}

/// With `-P`, so that a `random.py` in the workspace cannot stop a kernel from starting.
pub(super) fn build_python_argv(paths: &Paths, role: &str) -> Vec<String> {
    let python = paths.venv.join("bin/python").display().to_string();
    [
        &python,
        "-Pc",
        "from cellblock_kernel.main import main; main()",
        role,
    ]
    .map(String::from)
    .into()
}

/// With `-IS`, so that no code of the session's runs in the loader.
pub(super) fn build_loader_argv(paths: &Paths) -> Vec<String> {
    let (python, script) = (
        paths.venv.join("bin/python"),
        paths.runtime.join("cellblock_kernel/checkpoint/native.py"),
    );
    vec![
        python.display().to_string(),
        "-IS".into(),
        script.display().to_string(),
    ]
}

/// The environment of every jailed process. It inherits nothing from the server's environment.
pub(super) fn build_base_env(paths: &Paths) -> BTreeMap<String, String> {
    let (home, tmp, venv) = (
        paths.home.display(),
        paths.tmp.display(),
        paths.venv.display(),
    );
    let variables = [
        ("PATH", format!("{venv}/bin:/usr/local/bin:/usr/bin:/bin")),
        ("VIRTUAL_ENV", venv.to_string()),
        ("HOME", home.to_string()),
        ("USER", "user".into()),
        ("LOGNAME", "user".into()),
        ("SHELL", "/bin/bash".into()),
        ("LANG", "C.UTF-8".into()),
        ("PAGER", "cat".into()),
        ("PYTHONUNBUFFERED", "1".into()),
        // The workspace is for the user's files, so caches go elsewhere.
        ("TMPDIR", tmp.to_string()),
        ("XDG_CACHE_HOME", format!("{tmp}/.cache")),
        ("XDG_CONFIG_HOME", format!("{tmp}/.config")),
        ("IPYTHONDIR", format!("{tmp}/.ipython")),
        // The relay has a shared cache; a second copy would count against the disk limit.
        ("PIP_NO_CACHE_DIR", "1".into()),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1".into()),
        ("UV_NO_CACHE", "1".into()),
        ("UV_LINK_MODE", "copy".into()),
        ("UV_PYTHON_DOWNLOADS", "never".into()),
    ];
    let variables = variables.map(|(name, value)| (name.to_owned(), value));
    variables
        .into_iter()
        .chain(Environment::build_variables(&paths.runtime, &paths.tmp))
        .collect()
}

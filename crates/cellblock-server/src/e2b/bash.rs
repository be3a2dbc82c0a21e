//! Runs bash cells without a bash kernel. Each cell is a command that loads and saves the shell's
//! state.

use std::collections::BTreeMap;

use cellblock_manager::ErrorKind;
use cellblock_manager::commands::{CommandRequest, TimeLimit};
use cellblock_workspace::FilePath;

use super::error::E2bResult;
use super::processes::ScopedCommand;
use super::sandbox::Sandbox;

/// Saves only the variables that the cell changed, so that the session's secrets are not written to
/// disk.
const CELL_WRAPPER: &str = r#"
__state=$1 __cell=$2; set --
declare -A __before
for __name in $(compgen -v); do __before[$__name]=${!__name-}; done
__save() {
  set +eux; unset IFS
  for __name in $(compgen -v); do
    case $__name in
      _|__*|BASH*|EPOCH*|FUNCNAME|LINENO|PIPESTATUS|PWD|RANDOM|SECONDS|SHELLOPTS|SRANDOM) continue;;
    esac
    [[ ${__before[$__name]+set} && ${__before[$__name]} == "${!__name}" ]] || declare -p "$__name"
  done
  declare -f
  printf 'cd %q\n' "$PWD"
}
[ -e "$__state" ] && . "$__state"
trap '__save 2>/dev/null >| "$__state"' EXIT
eval "$__cell"
"#;

pub(super) struct Shell {
    state_file: String,
    cwd: String,
}

impl Shell {
    pub(super) fn new(id: &str, cwd: &str) -> Self {
        Self {
            state_file: format!("/tmp/.bash-context-{id}"),
            cwd: cwd.to_owned(),
        }
    }

    pub(super) async fn run(
        self,
        sandbox: &Sandbox,
        code: String,
        env: BTreeMap<String, String>,
    ) -> E2bResult<ScopedCommand> {
        let bash = ["bash", "-c", CELL_WRAPPER, "bash"].map(String::from);
        let request = CommandRequest {
            argv: bash.into_iter().chain([self.state_file, code]).collect(),
            cwd: Some(self.cwd),
            env,
            time_limit: TimeLimit::Unlimited,
            ..Default::default()
        };
        ScopedCommand::start(sandbox, request).await
    }

    pub(super) async fn reset(&self, sandbox: &Sandbox) -> E2bResult<()> {
        let path = FilePath::parse_jail_path(&self.state_file)?;
        match sandbox.session.open_files()?.remove(&path).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

//! Jupyter kernelspecs that the operator has registered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cellblock_model::settings::PYTHON_KERNEL;
use serde::{Deserialize, Serialize};

use cellblock_model::{ErrorKind, Result};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct KernelSpec {
    pub argv: Vec<String>,
    pub display_name: String,
    pub language: String,
    #[serde(default, skip_serializing)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub interrupt_mode: InterruptMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum InterruptMode {
    #[default]
    Signal,
    Message,
}

impl KernelSpec {
    /// Reads `kernel.json` from each directory, and adds the built-in Python kernel.
    pub fn read_all(directories: &BTreeMap<String, PathBuf>) -> Result<BTreeMap<String, Self>> {
        let python = Self {
            argv: Vec::new(),
            display_name: "Python 3 (Cellblock)".into(),
            language: "python".into(),
            env: BTreeMap::new(),
            interrupt_mode: InterruptMode::Signal,
        };
        let mut specs = BTreeMap::from([(PYTHON_KERNEL.to_owned(), python)]);
        for (name, directory) in directories {
            let invalid =
                |cause: &str| ErrorKind::Invalid.with_message(format!("kernels.{name}: {cause}"));
            let spec = Self::read(directory).map_err(|cause| invalid(&cause))?;
            if specs.insert(name.clone(), spec).is_some() {
                return Err(invalid("the built-in kernel has this name"));
            }
        }
        Ok(specs)
    }

    fn read(directory: &Path) -> Result<Self, String> {
        let path = directory.join("kernel.json");
        let read = std::fs::read(&path).and_then(|json| Ok(serde_json::from_slice::<Self>(&json)?));
        let mut spec = read.map_err(|error| format!("{}: {error}", path.display()))?;
        if spec.argv.is_empty() {
            return Err(format!("{}: argv is empty", path.display()));
        }
        for text in spec.argv.iter_mut().chain(spec.env.values_mut()) {
            *text = text.replace("{resource_dir}", &directory.display().to_string());
        }
        Ok(spec)
    }
}

//! Validates settings against the operator's policy. An invalid value is rejected, never clamped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use cellblock_relay::HostRule;
use serde::Deserialize;

use super::{Limits, Metadata, PYTHON_KERNEL, Seconds, Settings};
use crate::ErrorKind::{Forbidden, Invalid, TooLarge};
use crate::Result;

/// The smallest limits with which a kernel starts.
const MIN_LIMITS: Limits = Limits {
    memory_mb: 32,
    cpus: 0.05,
    processes: 8,
    disk_mb: 1,
    output_kb: 1,
    code_kb: 1,
};
const MAX_METADATA_BYTES: usize = 64 << 10;
/// `execve` rejects a variable of 128 KiB or more (`MAX_ARG_STRLEN`).
const MAX_VARIABLE_BYTES: usize = 127 << 10;
/// Well below `ARG_MAX`.
const MAX_TOTAL_VARIABLE_BYTES: usize = 512 << 10;
const MAX_SECRET_COUNT: usize = 256;
const MAX_ALLOWED_HOST_COUNT: usize = 64;

/// The maximum values that a session may request.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ceilings {
    pub memory_mb: u64,
    pub cpus: f64,
    pub processes: u32,
    pub disk_mb: u64,
    pub output_kb: u64,
    pub code_kb: u64,
    pub timeout_s: Seconds,
    pub idle_timeout_s: Seconds,
    /// `None` allows unlimited retention.
    pub retention_s: Option<Seconds>,
}

impl Ceilings {
    fn to_limits(&self) -> Limits {
        let Self {
            memory_mb,
            cpus,
            processes,
            disk_mb,
            output_kb,
            code_kb,
            ..
        } = *self;
        Limits {
            memory_mb,
            cpus,
            processes,
            disk_mb,
            output_kb,
            code_kb,
        }
    }
}

impl Default for Ceilings {
    fn default() -> Self {
        Self {
            memory_mb: 16_384,
            cpus: 16.0,
            processes: 4096,
            disk_mb: 65_536,
            output_kb: 16_384,
            code_kb: 8192,
            timeout_s: Seconds::from_secs(86_400),
            idle_timeout_s: Seconds::from_secs(604_800),
            retention_s: None,
        }
    }
}

/// What the operator allows a session to request.
pub struct SettingsPolicy<'a> {
    pub ceilings: &'a Ceilings,
    /// The kernels other than [`PYTHON_KERNEL`], by name.
    pub kernels: &'a BTreeMap<String, PathBuf>,
    pub datasets: &'a BTreeMap<String, PathBuf>,
    pub allow_hosts: &'a [HostRule],
    pub requires_precheck: bool,
}

impl SettingsPolicy<'_> {
    pub fn check_settings(&self, settings: &Settings) -> Result<()> {
        let Settings {
            limits,
            timeout_s,
            idle_timeout_s,
            retention_s,
            kernel,
            env,
            secrets,
            metadata,
            network,
            datasets,
            precheck,
            // Every value of these is allowed.
            profile: _,
            deadline: _,
            checkpoints: _,
            package_relay: _,
        } = settings;
        self.check_limits(limits)?;
        check_timeout("timeout_s", *timeout_s, self.ceilings.timeout_s)?;
        check_timeout(
            "idle_timeout_s",
            *idle_timeout_s,
            self.ceilings.idle_timeout_s,
        )?;
        self.check_retention(*retention_s)?;
        check_variables("env", env)?;
        check_variables("secrets", secrets.variables())?;
        check_ceiling(
            "the number of secrets",
            secrets.variables().len(),
            MAX_SECRET_COUNT,
        )?;
        check_metadata(metadata)?;
        self.check_kernel(kernel)?;
        self.check_datasets(datasets)?;
        self.check_hosts(&network.allow_hosts)?;
        if self.requires_precheck && !precheck {
            return Err(Forbidden.with_message("precheck: this server checks every session's code"));
        }
        Ok(())
    }

    pub fn check_kernel(&self, name: &str) -> Result<()> {
        if name == PYTHON_KERNEL || self.kernels.contains_key(name) {
            return Ok(());
        }
        let available: Vec<_> = [PYTHON_KERNEL]
            .into_iter()
            .chain(self.kernels.keys().map(String::as_str))
            .collect();
        Err(Invalid
            .with_message(format!("kernel: this server has none named {name:?}"))
            .with_hint(format!("available kernels: {}", available.join(", "))))
    }

    fn check_limits(&self, limits: &Limits) -> Result<()> {
        let bounds = MIN_LIMITS
            .list_named_values()
            .into_iter()
            .zip(self.ceilings.to_limits().list_named_values());
        for ((field, value), ((_, minimum), (_, ceiling))) in
            limits.list_named_values().into_iter().zip(bounds)
        {
            if value < minimum {
                return Err(
                    Invalid.with_message(format!("{field} is {value}; the minimum is {minimum}"))
                );
            }
            check_ceiling(field, value, ceiling)?;
        }
        Ok(())
    }

    fn check_retention(&self, retention_s: Option<Seconds>) -> Result<()> {
        match (retention_s, self.ceilings.retention_s) {
            (Some(value), Some(ceiling)) => check_ceiling("retention_s", value, ceiling),
            (None, Some(ceiling)) => Err(Invalid.with_message(format!(
                "retention_s is null; this server's ceiling is {ceiling}"
            ))),
            (_, None) => Ok(()),
        }
    }

    fn check_datasets(&self, names: &[String]) -> Result<()> {
        match names.iter().find(|name| !self.datasets.contains_key(*name)) {
            Some(name) => Err(Invalid
                .with_message(format!("datasets: this server offers none named {name:?}"))
                .with_hint(format!("available datasets: {:?}", self.datasets.keys()))),
            None => Ok(()),
        }
    }

    fn check_hosts(&self, hosts: &[HostRule]) -> Result<()> {
        check_ceiling(
            "the length of network.allow_hosts",
            hosts.len(),
            MAX_ALLOWED_HOST_COUNT,
        )?;
        let is_allowed = |host| self.allow_hosts.iter().any(|rule| rule.covers(host));
        match hosts.iter().find(|host| !is_allowed(*host)) {
            Some(host) => Err(Forbidden
                .with_message(format!("network.allow_hosts: this server does not allow {host}"))
                .with_hint("the operator lists the reachable hosts in the configuration's network.allow_hosts")),
            None => Ok(()),
        }
    }
}

fn check_ceiling<T: PartialOrd + Display>(field: &str, value: T, ceiling: T) -> Result<()> {
    if value > ceiling {
        return Err(Invalid.with_message(format!(
            "{field} is {value}; this server's ceiling is {ceiling}"
        )));
    }
    Ok(())
}

pub fn check_timeout(field: &str, value: Seconds, ceiling: Seconds) -> Result<()> {
    if value.duration().is_zero() {
        return Err(Invalid.with_message(format!("{field} must be more than 0")));
    }
    check_ceiling(field, value, ceiling)
}

pub fn check_metadata(metadata: &Metadata) -> Result<()> {
    let size = serde_json::to_vec(metadata).map_or(usize::MAX, |json| json.len());
    if size > MAX_METADATA_BYTES {
        return Err(TooLarge.with_message(format!(
            "metadata is {size} bytes; the maximum is {MAX_METADATA_BYTES}"
        )));
    }
    Ok(())
}

pub fn check_variables(field: &str, variables: &BTreeMap<String, String>) -> Result<()> {
    let mut total = 0;
    for (name, value) in variables {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(
                Invalid.with_message(format!("{field}: {name:?} is not a valid variable name"))
            );
        }
        if value.contains('\0') {
            return Err(
                Invalid.with_message(format!("{field}: the value of {name} contains a NUL"))
            );
        }
        let bytes = name.len() + value.len();
        total += bytes;
        if bytes > MAX_VARIABLE_BYTES || total > MAX_TOTAL_VARIABLE_BYTES {
            return Err(TooLarge.with_message(format!(
                "{field} may contain {MAX_VARIABLE_BYTES} bytes in one variable and {MAX_TOTAL_VARIABLE_BYTES} in total"
            )));
        }
    }
    Ok(())
}

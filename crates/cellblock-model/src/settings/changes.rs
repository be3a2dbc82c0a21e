//! Applies a request to settings, and compares two sets of settings.

use std::collections::BTreeMap;

use super::{
    Limits, LimitsRequest, Network, PYTHON_KERNEL, Profile, Seconds, Secrets, Settings,
    SettingsRequest,
};
use crate::ErrorKind::{Forbidden, Invalid};
use crate::Result;

/// The settings, grouped by the point at which they take effect.
struct Groups<'a> {
    jail: JailGroup<'a>,
    environment: EnvironmentGroup<'a>,
}

/// What a jail and its kernel are built from. These are fixed when the session is created.
#[derive(PartialEq)]
struct JailGroup<'a> {
    kernel: &'a str,
    datasets: &'a [String],
    network: &'a Network,
    package_relay: bool,
}

/// The environment variables of a kernel.
#[derive(PartialEq)]
struct EnvironmentGroup<'a> {
    env: &'a BTreeMap<String, String>,
    secrets: &'a Secrets,
}

impl Settings {
    fn split_into_groups(&self) -> Groups<'_> {
        let Self {
            kernel,
            datasets,
            network,
            package_relay,
            env,
            secrets,
            // These are applied to a running jail, or read by the server when it needs them.
            profile: _,
            limits: _,
            timeout_s: _,
            idle_timeout_s: _,
            retention_s: _,
            deadline: _,
            checkpoints: _,
            metadata: _,
            precheck: _,
        } = self;
        Groups {
            jail: JailGroup {
                kernel,
                datasets,
                network,
                package_relay: *package_relay,
            },
            environment: EnvironmentGroup { env, secrets },
        }
    }

    /// Applies the request's profile, and then its other fields. `default_profile` supplies the
    /// values for a change from `strict` to `default`.
    pub fn apply_request(&self, request: SettingsRequest, default_profile: &Self) -> Self {
        let SettingsRequest {
            profile,
            limits,
            timeout_s,
            idle_timeout_s,
            retention_s,
            deadline,
            checkpoints,
            kernel,
            env,
            secrets,
            metadata,
            network,
            datasets,
            package_relay,
            precheck,
            // Selects the base settings, and is not one of them.
            snapshot: _,
        } = request;
        let mut base = match profile.filter(|profile| *profile != self.profile) {
            Some(Profile::Strict) => self.with_profile_of(&Self::new_strict()),
            Some(Profile::Default) => self.with_profile_of(default_profile),
            None => self.clone(),
        };
        base.env.extend(env.unwrap_or_default());
        if let Some(secrets) = secrets {
            base.secrets.extend(secrets);
        }
        Self {
            profile: base.profile,
            limits: base.limits.apply_request(limits.unwrap_or_default()),
            timeout_s: timeout_s.unwrap_or(base.timeout_s),
            idle_timeout_s: idle_timeout_s.unwrap_or(base.idle_timeout_s),
            retention_s: retention_s.unwrap_or(base.retention_s),
            deadline: deadline.unwrap_or(base.deadline),
            checkpoints: checkpoints.unwrap_or(base.checkpoints),
            kernel: kernel.unwrap_or(base.kernel),
            env: base.env,
            secrets: base.secrets,
            metadata: metadata.unwrap_or(base.metadata),
            network: network.unwrap_or(base.network),
            datasets: datasets.unwrap_or(base.datasets),
            package_relay: package_relay.unwrap_or(base.package_relay),
            precheck: precheck.unwrap_or(base.precheck),
        }
    }

    fn new_strict() -> Self {
        Self {
            profile: Profile::Strict,
            limits: Limits {
                memory_mb: 128,
                cpus: 0.5,
                processes: 32,
                disk_mb: 16,
                output_kb: 64,
                code_kb: 4,
            },
            timeout_s: Seconds::from_secs(5),
            retention_s: Some(Seconds::from_secs(0)),
            checkpoints: false,
            package_relay: false,
            precheck: true,
            ..Self::default()
        }
    }

    /// Takes the fields that a profile defines from `source`, and the others from `self`.
    fn with_profile_of(&self, source: &Self) -> Self {
        Self {
            profile: source.profile,
            limits: source.limits,
            timeout_s: source.timeout_s,
            retention_s: source.retention_s,
            checkpoints: source.checkpoints,
            network: source.network.clone(),
            package_relay: source.package_relay,
            precheck: source.precheck,
            idle_timeout_s: self.idle_timeout_s,
            deadline: self.deadline,
            kernel: self.kernel.clone(),
            env: self.env.clone(),
            secrets: self.secrets.clone(),
            metadata: self.metadata.clone(),
            datasets: self.datasets.clone(),
        }
    }

    /// Whether a running kernel must be reconfigured for the change from `self` to `next`.
    pub fn requires_kernel_reconfiguration(&self, next: &Self) -> bool {
        self.split_into_groups().environment != next.split_into_groups().environment
            || self.limits.cpus != next.limits.cpus
    }

    /// Whether a session that was started with `self` can be given `requested` without a restart.
    pub fn is_adaptable_to(&self, requested: &Self) -> bool {
        let Groups { jail, environment } = self.split_into_groups();
        let other = requested.split_into_groups();
        let can_set_environment =
            requested.kernel == PYTHON_KERNEL && requested.allows_template_fork();
        let get_tmpfs_size = |settings: &Self| {
            settings
                .keeps_files_in_memory()
                .then_some(settings.limits.disk_mb)
        };
        jail == other.jail
            && (environment == other.environment || can_set_environment)
            && get_tmpfs_size(self) == get_tmpfs_size(requested)
    }

    /// Rejects a change to a setting that is fixed when the session is created.
    pub fn check_change(&self, next: &Self) -> Result<()> {
        let JailGroup {
            kernel,
            datasets,
            network,
            package_relay,
        } = self.split_into_groups().jail;
        let changes = [
            ("profile", self.profile != next.profile),
            ("kernel", kernel != next.kernel),
            ("datasets", datasets != next.datasets),
            ("network", *network != next.network),
            ("package_relay", package_relay != next.package_relay),
        ];
        match changes.iter().find(|(_, is_changed)| *is_changed) {
            Some((field, _)) => Err(Invalid
                .with_message(format!("{field} is fixed when a session is created"))
                .with_hint("take a snapshot, and start a new session from it")),
            None => Ok(()),
        }
    }

    /// Rejects a change that gives the session more resources or rights than it has.
    pub fn check_not_widened(&self, next: &Self) -> Result<()> {
        let Self {
            profile,
            limits,
            timeout_s,
            idle_timeout_s,
            retention_s,
            deadline,
            checkpoints,
            network,
            datasets,
            package_relay,
            precheck,
            // These grant nothing that a cell does not already have.
            kernel: _,
            env: _,
            secrets: _,
            metadata: _,
        } = self;
        let is_retention_longer =
            retention_s.is_some_and(|current| next.retention_s.is_none_or(|next| next > current));
        let is_deadline_weaker = deadline.is_some_and(|current| {
            next.deadline
                .is_none_or(|next| next.at > current.at || next.then != current.then)
        });
        let others = [
            ("timeout_s", next.timeout_s > *timeout_s),
            ("idle_timeout_s", next.idle_timeout_s > *idle_timeout_s),
            ("retention_s", is_retention_longer),
            ("deadline", is_deadline_weaker),
            (
                "checkpoints",
                *profile == Profile::Strict && next.checkpoints && !checkpoints,
            ),
            ("precheck", *precheck && !next.precheck),
            ("network", *network != next.network),
            ("datasets", *datasets != next.datasets),
            ("package_relay", next.package_relay && !package_relay),
        ];
        let mut changes = (limits.list_named_values().into_iter())
            .zip(next.limits.list_named_values())
            .map(|((field, current), (_, next))| (field, next > current))
            .chain(others);
        match changes.find(|(_, is_widened)| *is_widened) {
            Some((field, _)) => {
                Err(Forbidden.with_message(format!("a session's own token cannot widen {field}")))
            }
            None => Ok(()),
        }
    }
}

impl Limits {
    fn apply_request(self, request: LimitsRequest) -> Self {
        let LimitsRequest {
            memory_mb,
            cpus,
            processes,
            disk_mb,
            output_kb,
            code_kb,
        } = request;
        Self {
            memory_mb: memory_mb.unwrap_or(self.memory_mb),
            cpus: cpus.unwrap_or(self.cpus),
            processes: processes.unwrap_or(self.processes),
            disk_mb: disk_mb.unwrap_or(self.disk_mb),
            output_kb: output_kb.unwrap_or(self.output_kb),
            code_kb: code_kb.unwrap_or(self.code_kb),
        }
    }
}

//! The settings of a session whose request specifies none.

use cellblock_model::Result;
use cellblock_model::settings::{Settings, SettingsRequest};

use super::Config;

pub(crate) struct DefaultSettings {
    /// The built-in defaults, with the configuration's `[defaults]` applied.
    pub(crate) settings: Settings,
    /// The same without `defaults.profile`. A request for the `default` profile resets to these.
    default_profile: Settings,
}

impl DefaultSettings {
    pub(crate) fn resolve(config: &Config) -> Result<Self> {
        let built_in = Settings::default();
        let settings = built_in.apply_request(config.defaults.clone(), &built_in);
        (config.get_settings_policy().check_settings(&settings))
            .map_err(|error| error.kind.with_message(format!("defaults: {error}")))?;
        let without_profile = SettingsRequest {
            profile: None,
            ..config.defaults.clone()
        };
        Ok(Self {
            settings,
            default_profile: built_in.apply_request(without_profile, &built_in),
        })
    }

    /// The result has not been checked against the policy.
    pub(crate) fn apply_request(&self, base: &Settings, request: SettingsRequest) -> Settings {
        base.apply_request(request, &self.default_profile)
    }
}

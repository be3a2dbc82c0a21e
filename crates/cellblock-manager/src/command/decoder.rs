//! Decodes the output of commands and installs as UTF-8, and redacts secrets.

use std::sync::Arc;

use cellblock_kernel::output::Utf8Decoder;
use cellblock_model::redaction::StreamRedactor;
use cellblock_model::settings::Settings;

/// Returns a session's current settings.
pub(crate) type SettingsSource = Arc<dyn Fn() -> Arc<Settings> + Send + Sync>;

/// Reads the secrets for each chunk, so a `PATCH` also applies to a running process.
pub(crate) struct RedactingDecoder {
    get_settings: SettingsSource,
    decoder: Utf8Decoder,
    redactor: StreamRedactor,
}

impl RedactingDecoder {
    pub(crate) fn new(get_settings: SettingsSource) -> Self {
        Self {
            get_settings,
            decoder: Utf8Decoder::default(),
            redactor: StreamRedactor::default(),
        }
    }

    pub(crate) fn decode(&mut self, chunk: &[u8]) -> String {
        let settings = (self.get_settings)();
        self.redactor
            .push(settings.secrets.redactor(), self.decoder.decode(chunk))
    }

    /// Returns the text that is still buffered at the end of the stream.
    pub(crate) fn finish(&mut self) -> String {
        let settings = (self.get_settings)();
        let redactor = settings.secrets.redactor();
        self.redactor.push(redactor, self.decoder.finish()) + &self.redactor.flush(redactor)
    }
}

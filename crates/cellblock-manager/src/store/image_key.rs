//! The key that encrypts the images of sessions with secrets. It is never in the data directory.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use cellblock_image::{KEY_BYTES, Key};
use cellblock_model::{ErrorKind, Result};

use super::files::create_private_directory;
use crate::config::Config;

/// If the default file cannot be used, the key lasts only as long as the server. Sessions with secrets
/// are then rebuilt from their pickles after a restart, and say so.
pub(super) fn load_image_key(config: &Config, data_directory: &Path) -> Result<Key> {
    let default_path = || {
        let cache_directory = config
            .environment
            .cache_dir
            .clone()
            .or_else(|| cellblock_environment::default_cache_dir().ok())?;
        Some(cache_directory.join("image-key"))
    };
    let path = config
        .image_key_file
        .clone()
        .or_else(default_path)
        .unwrap_or_default();
    read_or_create_key(&path, data_directory).or_else(|error| {
        let message = format!("image_key_file: cannot use {}: {error}", path.display());
        if config.image_key_file.is_some() {
            return Err(ErrorKind::Invalid.with_message(message));
        }
        tracing::warn!(
            "{message}; sessions with secrets will not be resumed exactly after a restart"
        );
        Ok(Key::generate())
    })
}

fn read_or_create_key(path: &Path, data_directory: &Path) -> io::Result<Key> {
    let path = std::path::absolute(path)?;
    let parent = path.parent().unwrap_or(&path);
    create_private_directory(parent)?;
    if parent.canonicalize()?.starts_with(data_directory) {
        return Err(io::Error::other("it is inside the data directory"));
    }
    if !path.exists() {
        let mut file = tempfile::NamedTempFile::new_in(parent)?;
        writeln!(file, "{}", hex::encode(Key::generate().0))?;
        file.as_file().sync_all()?;
        // Another server may have created it meanwhile, and then its key is the one to use.
        let _ = file.persist_noclobber(&path);
    }
    let mut key = [0; KEY_BYTES];
    let decoded = hex::decode_to_slice(fs::read_to_string(&path)?.trim(), &mut key);
    decoded
        .map_err(|_| io::Error::other(format!("expected {} hexadecimal digits", 2 * KEY_BYTES)))?;
    Ok(Key(key))
}

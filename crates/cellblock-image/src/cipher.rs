//! Authenticated encryption of images that may hold secrets, with AES-256-GCM.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;
use serde::{Deserialize, Serialize};

pub const KEY_BYTES: usize = 32;
pub(crate) const TAG_BYTES: usize = 16;
pub(crate) type NonceBytes = [u8; NONCE_LEN];

/// The server's key encrypts manifests, and a manifest holds a random key for each encrypted layer.
#[derive(Clone, Deserialize, Serialize)]
pub struct Key(pub [u8; KEY_BYTES]);

pub(crate) fn generate_random<const LENGTH: usize>() -> [u8; LENGTH]
where
    [u8; LENGTH]: ring::rand::RandomlyConstructable,
{
    ring::rand::generate(&SystemRandom::new())
        .expect("getrandom does not fail")
        .expose()
}

impl Key {
    pub fn generate() -> Self {
        Self(generate_random())
    }

    pub(crate) fn create_cipher(&self) -> Cipher {
        Cipher(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, &self.0).expect("the key has AES-256's length"),
        ))
    }
}

pub(crate) struct Cipher(LessSafeKey);

impl Cipher {
    /// Appends [`TAG_BYTES`]. A nonce must be used once for each key.
    pub(crate) fn encrypt(&self, nonce: NonceBytes, data: &mut Vec<u8>) {
        let nonce = Nonce::assume_unique_for_key(nonce);
        self.0
            .seal_in_place_append_tag(nonce, Aad::empty(), data)
            .expect("the data is below GCM's limit of 64 GiB");
    }

    /// Returns false if the key is wrong or the data has changed.
    pub(crate) fn decrypt(&self, nonce: NonceBytes, data: &mut Vec<u8>) -> bool {
        let decrypted =
            self.0
                .open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), data);
        decrypted
            .map(|plaintext| plaintext.len())
            .map(|length| data.truncate(length))
            .is_ok()
    }
}

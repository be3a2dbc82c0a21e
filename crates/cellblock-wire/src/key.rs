//! The HMAC key that signs one kernel's messages.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use uuid::Uuid;

#[derive(Clone)]
pub struct Key(Arc<str>);

impl Key {
    pub fn random() -> Self {
        Self(format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple()).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn sign(&self, parts: &[Bytes]) -> String {
        hex::encode(self.compute_mac(parts).finalize().into_bytes())
    }

    /// Compares in constant time.
    pub(crate) fn verify_signature(&self, parts: &[Bytes], signature: &[u8]) -> bool {
        let mut decoded_signature = [0; 32];
        hex::decode_to_slice(signature, &mut decoded_signature).is_ok()
            && self
                .compute_mac(parts)
                .verify_slice(&decoded_signature)
                .is_ok()
    }

    fn compute_mac(&self, parts: &[Bytes]) -> Hmac<Sha256> {
        let mut digest = Hmac::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        for part in parts {
            Mac::update(&mut digest, part);
        }
        digest
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key(redacted)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_as_in_rfc_4231() {
        let parts = ["what do ya want ".into(), "for nothing?".into()];
        assert_eq!(
            Key("Jefe".into()).sign(&parts),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
    }

    #[test]
    fn debug_output_hides_the_key() {
        let key = Key::random();
        assert!(!format!("{key:?}").contains(key.as_str()));
    }
}

//! Encrypts a provider's object ID for one owner, so that no other can use it and nothing is stored.
//!
//! `resp_abc` becomes `resp_qpid…`. The encryption is deterministic, since clients compare IDs. A mere
//! signature would show the provider's own ID, which `allow_ids` would then open to everyone.

use std::sync::{Arc, Mutex};

use aes_gcm_siv::{
    Aes256GcmSiv, KeyInit, Nonce,
    aead::{Aead, Payload},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

pub(super) const MARKER: &str = "qpid";
const MAX_REMEMBERED_SECRETS: usize = 8;

#[derive(Clone)]
pub(super) struct IdCipher {
    secret: Arc<str>,
    cipher: Aes256GcmSiv,
}

/// The secrets that an upstream has had since this process started, so that IDs outlast a rotation.
#[derive(Default)]
pub(crate) struct Keyring(Mutex<Arc<[IdCipher]>>);

impl Keyring {
    /// The first cipher is that of `secret`, and encrypts. All of them decrypt.
    pub(super) fn get_ciphers(&self, secret: &Arc<str>, held_key: &Arc<str>) -> Arc<[IdCipher]> {
        let mut ciphers = self.0.lock().expect("no holder panics");
        let is_current = ciphers.first().is_some_and(|first| first.secret == *secret)
            && ciphers.iter().any(|cipher| cipher.secret == *held_key);
        if !is_current {
            let mut secrets = vec![secret, held_key];
            secrets.dedup();
            let earlier =
                ciphers.iter().filter(|cipher| !secrets.contains(&&cipher.secret)).cloned();
            let current = secrets.iter().map(|secret| IdCipher::new(secret));
            *ciphers = current.chain(earlier).take(MAX_REMEMBERED_SECRETS).collect();
        }
        ciphers.clone()
    }
}

impl IdCipher {
    fn new(secret: &Arc<str>) -> Self {
        let key =
            Sha256::new_with_prefix("quotapool object IDs\0").chain_update(&**secret).finalize();
        Self { secret: secret.clone(), cipher: Aes256GcmSiv::new(&key) }
    }

    pub fn encrypt_id(&self, owner: &str, id: &str) -> String {
        let (prefix, rest) = split_prefix(id);
        let payload = Payload { msg: rest.as_bytes(), aad: &format_context(owner, prefix) };
        let ciphertext =
            self.cipher.encrypt(&Nonce::default(), payload).expect("an ID is under 64 GiB");
        format!("{prefix}{MARKER}{}", URL_SAFE_NO_PAD.encode(ciphertext))
    }

    pub fn decrypt_id(&self, owner: &str, id: &str) -> Option<String> {
        let (prefix, encoded) = split_encrypted(id)?;
        let payload = Payload {
            msg: &URL_SAFE_NO_PAD.decode(encoded).ok()?,
            aad: &format_context(owner, prefix),
        };
        let rest = self.cipher.decrypt(&Nonce::default(), payload).ok()?;
        Some(format!("{prefix}{}", str::from_utf8(&rest).ok()?))
    }
}

pub(super) fn is_encrypted(id: &str) -> bool {
    split_encrypted(id).is_some()
}

fn format_context(owner: &str, prefix: &str) -> Vec<u8> {
    [owner, "\n", prefix].concat().into()
}

/// The prefix stays readable, because some clients tell kinds of object by it.
fn split_prefix(id: &str) -> (&str, &str) {
    let word_length = id.bytes().take_while(u8::is_ascii_lowercase).count();
    let has_prefix = id[word_length..].starts_with(['_', '-']) && !id.starts_with(MARKER);
    id.split_at(if has_prefix { word_length + 1 } else { 0 })
}

fn split_encrypted(id: &str) -> Option<(&str, &str)> {
    let (prefix, rest) = split_prefix(id);
    Some((prefix, rest.strip_prefix(MARKER)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_decrypts_only_for_its_owner_its_secret_and_its_prefix() {
        let [cipher, other] = ["one", "other"].map(|secret| IdCipher::new(&secret.into()));
        for id in ["resp_68af", "file-Ab_c", "4f0c-11ee", "plain", "qpid_1", "é"] {
            let encrypted = cipher.encrypt_id("ana", id);
            assert_eq!(cipher.decrypt_id("ana", &encrypted).as_deref(), Some(id));
            assert_eq!(
                [cipher.decrypt_id("ben", &encrypted), other.decrypt_id("ana", &encrypted)],
                [None, None]
            );
        }
        let encrypted = cipher.encrypt_id("ana", "msg_1");
        assert!(encrypted.starts_with("msg_qpid"));
        assert_eq!(cipher.decrypt_id("ana", &encrypted.replacen("msg", "resp", 1)), None);
    }
}

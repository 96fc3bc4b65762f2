//! A coordinator client for each caller's token. The coordinators judge the tokens.

use std::{
    num::NonZeroUsize,
    sync::Mutex,
    time::{Duration, Instant},
};

use lru::LruCache;
use quotapool_client::{Builder, Client, Code, Error, Priority};
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use crate::{credentials::SecretDigest, objects::Owner};

const MAX_TOKENS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How long a revoked token can still reach the paths that are not metered, while a coordinator answers.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
const PROMPTLY: Duration = Duration::from_secs(2);

pub(crate) struct Clients {
    builder: Builder,
    /// For calls that bring no token.
    pub default: Client,
    /// A token proves nothing if the coordinators have stopped asking for one.
    must_need_tokens: bool,
    accepted: Mutex<LruCache<Option<SecretDigest>, Accepted>>,
}

#[derive(Clone)]
pub(crate) struct Accepted {
    pub client: Client,
    /// Absent for a token that may only read.
    pub max_priority: Option<Priority>,
    /// Why it may not use a held key, if it may not.
    pub doubt: Option<&'static str>,
    /// Absent if callers need no token.
    pub owner: Option<Owner>,
    at: Instant,
}

impl Clients {
    pub fn new(builder: Builder, must_need_tokens: bool) -> Result<Self, Error> {
        let accepted = Mutex::new(LruCache::sparse(MAX_TOKENS));
        Ok(Self { default: builder.clone().build()?, builder, must_need_tokens, accepted })
    }

    /// Checks a token before its caller's body is read, unless that was done just now.
    pub async fn for_token(&self, token: Option<&[u8]>) -> Result<Accepted, Error> {
        let digest = token.map(|token| Sha256::digest(token).into());
        let known = self.accepted.lock().expect("no holder panics").get(&digest).cloned();
        let client = match (&known, token) {
            (Some(known), _) if known.at.elapsed() < TRUSTED_FOR => return Ok(known.clone()),
            (Some(known), _) => known.client.clone(),
            (None, Some(token)) => {
                self.builder.clone().token(String::from_utf8_lossy(token)).build()?
            }
            (None, None) => self.default.clone(),
        };
        let entry = match (self.verify(&client).await, known) {
            (Ok(entry), _) => entry,
            // Polls and cancels need no quota, so they go on for a caller that is known.
            (Err(Error::Unavailable(_)), Some(known)) => Accepted { at: Instant::now(), ..known },
            (Err(Error::Unavailable(_)), None) if client.proceeds_when_unavailable() => Accepted {
                client,
                max_priority: Some(Priority::High),
                doubt: Some("no coordinator is available to check the token, so no key is lent"),
                owner: None,
                at: Instant::now(),
            },
            (Err(error), _) => {
                self.accepted.lock().expect("no holder panics").pop(&digest);
                return Err(error);
            }
        };
        self.accepted.lock().expect("no holder panics").put(digest, entry.clone());
        Ok(entry)
    }

    /// Like [`Clients::for_token`], but soon goes by what it last heard, as a scrape must in an outage.
    pub async fn admit_promptly(&self, token: Option<&[u8]>) -> Result<(), Error> {
        let digest = token.map(|token| Sha256::digest(token).into());
        match timeout(PROMPTLY, self.for_token(token)).await {
            Ok(verdict) => verdict.map(drop),
            Err(_) if self.accepted.lock().expect("no holder panics").contains(&digest) => Ok(()),
            Err(_) => Err(Error::Unavailable("none answered in time to check the token".into())),
        }
    }

    async fn verify(&self, client: &Client) -> Result<Accepted, Error> {
        let token = client.verify().await?;
        let takes_anyone = self.must_need_tokens && !refuses(self.default.verify().await)?;
        Ok(Accepted {
            client: client.clone(),
            max_priority: (!token.may_only_read).then(|| token.max_priority()),
            doubt: takes_anyone
                .then_some("the coordinators no longer ask for tokens, so no key is lent"),
            owner: (!token.caller.is_empty()).then(|| Owner::new(&token.team, &token.caller)),
            at: Instant::now(),
        })
    }
}

/// Whether these coordinators turn away a call that brings no token of its own.
pub async fn needs_tokens(coordinators: Builder) -> Result<bool, Error> {
    refuses(coordinators.proceed_when_unavailable(false).connect().await)
}

fn refuses<T>(answer: Result<T, Error>) -> Result<bool, Error> {
    match answer {
        Err(Error::Rejected { code: Code::Unauthenticated, .. }) => Ok(true),
        result => result.map(|_| false),
    }
}

//! The last call of each session, from which a pool predicts what the provider has cached.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;

use crate::{Prompt, SessionDigest, Time};

const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();
/// Sessions outlive the cache, since a call that resumes one is a likely miss, and a first call is not.
const RETENTION_TTLS: u32 = 12;
/// Leaves time between a prediction and the call's arrival at the provider.
const USABLE_TTL_SHARE: f64 = 0.95;

/// What is known of the cached prefix of a prompt. Each state has its own hit rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CacheState {
    Warm,
    /// The prefix was last used more than `cache_ttl` ago.
    Expired,
    Unknown,
}

/// The most of a prompt that may be read from the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CacheCandidate {
    pub state: CacheState,
    pub tokens: u32,
}

struct LastCall {
    granted_at: Time,
    input_tokens: u32,
}

pub(crate) struct Sessions(LruCache<SessionDigest, LastCall>);

impl Default for Sessions {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_SESSIONS))
    }
}

impl Sessions {
    /// For a call that is sent at `now`, `wait_time` after its caller declared `prompt`.
    pub fn find_candidate(
        &self,
        now: Time,
        cache_ttl: Duration,
        prompt: Prompt,
        wait_time: Duration,
    ) -> CacheCandidate {
        let last_call = prompt.session.and_then(|session| self.0.peek(&session));
        let tokens = match (prompt.cached_tokens, last_call) {
            (0, None) => {
                return CacheCandidate { state: CacheState::Unknown, tokens: prompt.tokens };
            }
            (0, Some(last_call)) => last_call.input_tokens,
            (declared, _) => declared,
        };
        let idle_time = last_call.map_or(wait_time, |call| now.saturating_sub(call.granted_at));
        let is_warm = idle_time < cache_ttl.mul_f64(USABLE_TTL_SHARE);
        let state = if is_warm { CacheState::Warm } else { CacheState::Expired };
        CacheCandidate { state, tokens: tokens.min(prompt.tokens) }
    }

    /// Records a call that the provider served.
    pub fn record_call(&mut self, session: SessionDigest, granted_at: Time, input_tokens: u32) {
        if self.0.peek(&session).is_none_or(|last_call| last_call.granted_at <= granted_at) {
            self.0.put(session, LastCall { granted_at, input_tokens });
        }
    }

    pub fn evict_idle(&mut self, now: Time, cache_ttl: Duration) {
        let cutoff = now.saturating_sub(cache_ttl * RETENTION_TTLS);
        while self.0.peek_lru().is_some_and(|(_, last_call)| last_call.granted_at < cutoff) {
            self.0.pop_lru();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_session_is_warm_then_expired_then_unknown() {
        let (mut sessions, session) = (Sessions::default(), SessionDigest::MIN);
        let prompt = Prompt { tokens: 1200, session: Some(session), ..Prompt::default() };
        sessions.record_call(session, secs(0), 1000);
        for (now, state, tokens) in [
            (280, CacheState::Warm, 1000),
            (300, CacheState::Expired, 1000),
            (3601, CacheState::Unknown, 1200),
        ] {
            sessions.evict_idle(secs(now), secs(300));
            let candidate = sessions.find_candidate(secs(now), secs(300), prompt, secs(0));
            assert_eq!(candidate, CacheCandidate { state, tokens });
        }
    }

    #[test]
    fn a_declared_prefix_expires_while_its_call_waits() {
        let prompt = Prompt { tokens: 1200, cached_tokens: 900, ..Prompt::default() };
        let get_state = |wait_time| {
            Sessions::default().find_candidate(secs(999), secs(300), prompt, secs(wait_time)).state
        };
        assert_eq!([0, 300].map(get_state), [CacheState::Warm, CacheState::Expired]);
    }
}

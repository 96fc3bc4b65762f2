//! Request headers with which a test dictates a call, without sending megabytes of text.

/// Stands in for the count of the body's text.
pub const INPUT_TOKENS: &str = "x-test-input-tokens";
/// How much of the input is read from the cache. With [`SESSION`], only if that session is cached.
pub const CACHED_TOKENS: &str = "x-test-cached-tokens";
/// Calls with the same value extend one prompt.
pub const SESSION: &str = "x-test-session";
/// How much to generate, up to the call's cap.
pub const OUTPUT_TOKENS: &str = "x-test-output-tokens";
/// How long to generate for, in real time. A stream's headers are then sent at once.
pub const DURATION_MS: &str = "x-test-duration-ms";
/// Forces a failure that charges nothing, such as `throttle`, a 429 with `Retry-After: 2`. With
/// `new-turn-usage`, a chained call is charged for the whole chain but reports only its own turn.
pub const SCENARIO: &str = "x-test-scenario";

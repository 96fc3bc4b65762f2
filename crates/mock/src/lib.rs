//! A mock model provider that keeps its own rate-limit books.
//!
//! It judges the limiter, so it shares no code with it. By default it counts as recorded
//! traffic shows, and [`Settings`] selects among the other ways that a provider might. [`Books`] is
//! the bookkeeping alone, on the caller's clock; [`serve`] puts it behind `/v1` in real time.

mod books;
mod http;
mod latency;
mod settings;
mod vendor;

pub use books::{
    Books, Call, HeaderCount, Limit, Prefix, RateHeaders, Refusal, Room, Statement, Ticket, Totals,
};
pub use http::{RunningMock, Transport, serve, test_headers};
pub use latency::Latency;
pub use settings::{
    CachedInput, CapPolicy, Counting, HeaderMode, Limits, META_WINDOW, Settings, Stranger, Timing,
    WONDER, WindowKind,
};
pub use vendor::Vendor;

//! Counts the commits and cancels that no coordinator has answered yet, and those that none ever will.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Shared by all clients that come from clones of one [`crate::Builder`].
#[derive(Debug, Default)]
pub struct SettlementCounts {
    pending: AtomicU64,
    dropped: AtomicU64,
}

/// Counts as pending while it exists.
pub(crate) struct PendingSettlement(Arc<SettlementCounts>);

impl SettlementCounts {
    pub fn get_pending(&self) -> u64 {
        self.pending.load(Relaxed)
    }

    /// The usage of these calls is not recorded.
    pub fn get_dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    pub(crate) fn add_pending(self: &Arc<Self>) -> PendingSettlement {
        self.pending.fetch_add(1, Relaxed);
        PendingSettlement(self.clone())
    }

    pub(crate) fn add_dropped(&self, count: usize, cause: &str) {
        if count > 0 {
            self.dropped.fetch_add(count as u64, Relaxed);
            tracing::warn!(
                count,
                cause,
                "settlements were dropped, so their usage is not recorded"
            );
        }
    }
}

impl Drop for PendingSettlement {
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, Relaxed);
    }
}

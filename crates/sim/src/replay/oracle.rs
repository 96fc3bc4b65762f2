//! The least waiting that our order allows: priority, then arrival, with backfill. The oracle stands
//! at the provider's door and reads its books, so it keeps no margin and draws no 429.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use quotapool_client::Priority;
use quotapool_mock::{Books, CapPolicy, RateHeaders, Room, Settings, WONDER};

use super::{
    ReplayError,
    gate::{Call, Gate},
};

const POLLS_PER_WINDOW: u32 = 1200;
/// As far past the head as the coordinator looks in one caller's lane.
const MAX_DEPTH: usize = 64;

pub(super) struct Oracle {
    window: Duration,
    charges_cap: bool,
    now: Duration,
    queue: BTreeMap<(Reverse<Priority>, u64), Call>,
}

impl Oracle {
    pub fn new(provider: &Settings) -> Self {
        let charges_cap = provider.counting.cap != CapPolicy::Ignored;
        Self { window: provider.window, charges_cap, now: Duration::ZERO, queue: BTreeMap::new() }
    }

    fn tokens(&self, call: &Call, books: &Books) -> u64 {
        let input = books.get_counted_input(self.now, &call.build_provider_call());
        input.expect("the provider has Muse Wonder")
            + call.output_cap.filter(|_| self.charges_cap).unwrap_or(0)
    }

    /// The head if it has room, or else the first call that can pass it without delaying it.
    fn next(&self, books: &mut Books) -> Option<(Reverse<Priority>, u64)> {
        let sized =
            self.queue.iter().take(MAX_DEPTH).map(|(key, call)| (*key, self.tokens(call, books)));
        let candidates = Vec::from_iter(sized);
        let mut room_after = |polls: u32| {
            let later = self.now + self.window * polls / POLLS_PER_WINDOW;
            books.room_at(self.now, later, WONDER).expect("the provider has Muse Wonder")
        };
        let fits = |tokens: u64, room: Room| room.requests > 0 && tokens <= room.tokens;
        let (&(first, head), room) = (candidates.first()?, room_after(0));
        if fits(head, room) {
            return Some(first);
        }
        let mut passing = candidates.iter().filter(|(_, tokens)| fits(*tokens, room)).peekable();
        passing.peek()?;
        let polls: [u32; POLLS_PER_WINDOW as usize] = std::array::from_fn(|poll| poll as u32);
        let start = polls.partition_point(|&poll| !fits(head, room_after(poll)));
        let then = room_after(start as u32);
        let spare = Room {
            requests: then.requests.saturating_sub(1),
            tokens: then.tokens.saturating_sub(head),
        };
        passing.find(|(_, tokens)| fits(*tokens, spare)).map(|(key, _)| *key)
    }
}

impl Gate for Oracle {
    fn is_at_provider(&self) -> bool {
        true
    }

    fn ask(&mut self, call: Call) {
        self.queue.insert((Reverse(call.priority), call.number), call);
    }

    fn accepted(&mut self, _: &Call, _: Option<RateHeaders>) {}

    fn finished(&mut self, _: &Call) {}

    fn refused(&mut self, _: &Call, _: Option<RateHeaders>, _: Option<Duration>) {}

    fn run_until(
        &mut self,
        limit: Duration,
        books: &mut Books,
    ) -> Result<(Duration, Vec<Call>), ReplayError> {
        let granted = self.next(books).and_then(|key| self.queue.remove(&key));
        if granted.is_none() {
            let next_poll = self.now + self.window / POLLS_PER_WINDOW;
            self.now = if self.queue.is_empty() { limit } else { limit.min(next_poll) };
        }
        Ok((self.now, Vec::from_iter(granted)))
    }
}

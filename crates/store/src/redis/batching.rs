//! Merges the ledger requests of different teams into one script call.
//!
//! There is no background task. A caller that gets a permit sends every queued request, its own or not.

use std::{collections::VecDeque, sync::Mutex};

use quotapool_coordinator::ledger::{ScriptCall, StoreError};
use tokio::sync::{Semaphore, oneshot};

/// With two calls in flight, Redis runs one while the reply to the other is being processed.
const MAX_CALLS_IN_FLIGHT: usize = 2;
/// Keeps a merged call as short as one team's largest.
const MAX_ARGUMENT_COUNT: usize = 600;
/// A request costs Redis as much as this many arguments.
const ARGUMENTS_PER_REQUEST: usize = 20;

type Reply = Result<Vec<u8>, StoreError>;

pub(super) struct Batcher {
    queue: Mutex<VecDeque<(ScriptCall, oneshot::Sender<Reply>)>>,
    permits: Semaphore,
}

impl Batcher {
    pub fn new() -> Self {
        Self { queue: Mutex::default(), permits: Semaphore::new(MAX_CALLS_IN_FLIGHT) }
    }

    /// `send` runs several requests as one script call, and returns a reply for each.
    pub async fn submit<F: Future<Output = Result<Vec<Vec<u8>>, StoreError>>>(
        &self,
        call: ScriptCall,
        send: impl Fn(Vec<ScriptCall>) -> F,
    ) -> Reply {
        let (sender, mut receiver) = oneshot::channel();
        self.queue.lock().expect("no holder panics").push_back((call, sender));
        let reply = loop {
            let permit = tokio::select! {
                biased;
                reply = &mut receiver => break reply,
                permit = self.permits.acquire() => permit,
            };
            let (calls, mut senders) = self.take_calls(MAX_ARGUMENT_COUNT);
            if calls.is_empty() {
                drop(permit);
                break receiver.await;
            }
            match send(calls).await {
                Ok(replies) => {
                    for (sender, reply) in senders.into_iter().zip(replies) {
                        sender.send(Ok(reply)).ok();
                    }
                }
                Err(error) => {
                    // The queued requests would each wait out another timeout on the same server.
                    senders.extend(self.take_calls(usize::MAX).1);
                    for sender in senders {
                        sender.send(Err(error.clone())).ok();
                    }
                }
            }
        };
        reply.unwrap_or_else(|_| Err(StoreError::unreachable("the script call was cancelled")))
    }

    fn take_calls(&self, max_cost: usize) -> (Vec<ScriptCall>, Vec<oneshot::Sender<Reply>>) {
        let mut queue = self.queue.lock().expect("no holder panics");
        let mut total_cost = 0;
        let fits = |(index, (call, _)): &(usize, &(ScriptCall, _))| {
            total_cost += ARGUMENTS_PER_REQUEST + call.arguments.count();
            *index == 0 || total_cost <= max_cost
        };
        let count = queue.iter().enumerate().take_while(fits).count();
        queue.drain(..count).unzip()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use quotapool_coordinator::ledger::{Arguments, Script};

    use super::*;

    fn build_call(number: u8) -> ScriptCall {
        let arguments = Arguments::from_iter([[number]]);
        ScriptCall { script: Script::Ledger, keys: [].into(), arguments }
    }

    #[tokio::test]
    async fn requests_that_wait_share_a_call_and_each_gets_its_own_reply() {
        let (batcher, call_sizes) = (Batcher::new(), Mutex::new(Vec::new()));
        let echo = async |calls: Vec<ScriptCall>| {
            call_sizes.lock().unwrap().push(calls.len());
            tokio::task::yield_now().await;
            Ok(calls.iter().map(|call| call.arguments.iter().next().unwrap().to_vec()).collect())
        };
        let replies =
            join_all((0..10).map(|number| batcher.submit(build_call(number), echo))).await;
        for (number, reply) in (0..).zip(replies) {
            assert_eq!(reply.unwrap(), [number]);
        }
        assert_eq!(*call_sizes.lock().unwrap(), [1, 1, 8]);
    }

    #[tokio::test]
    async fn a_failed_call_fails_the_queued_requests_too() {
        let (batcher, call_count) = (Batcher::new(), Mutex::new(0));
        let fail = async |_| {
            *call_count.lock().unwrap() += 1;
            tokio::task::yield_now().await;
            Err(StoreError::unreachable("no answer"))
        };
        let replies =
            join_all((0..200).map(|number| batcher.submit(build_call(number), fail))).await;
        assert!(replies.iter().all(Result::is_err));
        assert_eq!(*call_count.lock().unwrap(), MAX_CALLS_IN_FLIGHT);
    }
}

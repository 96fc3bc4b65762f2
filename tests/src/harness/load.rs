//! Closed-loop callers on a rig: each commits its grant at once, and asks again.

use std::{collections::BTreeMap, time::Duration};

use quotapool_coordinator::Outcome;
use quotapool_proto::ReserveRequest;

use super::{Label, Rig, answered, secs, used};

#[derive(Default)]
pub struct Load {
    /// The coordinator and request of each waiter.
    waiting: BTreeMap<Label, (usize, ReserveRequest)>,
    /// When, to whom, and how many tokens.
    pub grants: Vec<(Duration, String, u64)>,
    /// The provider answers this caller's calls with a 401.
    pub refused_caller: String,
}

impl Load {
    /// Adds waiters, dealt between the two coordinators.
    pub fn add(&mut self, rig: &mut Rig, count: usize, request: ReserveRequest) {
        for coordinator in (0..2).cycle().take(count) {
            self.ask(rig, coordinator, ReserveRequest { max_wait: None, ..request.clone() });
        }
    }

    pub fn ask(&mut self, rig: &mut Rig, coordinator: usize, request: ReserveRequest) {
        self.waiting.insert(rig.at(coordinator).begin(request.clone()), (coordinator, request));
    }

    pub fn run(&mut self, rig: &mut Rig, seconds: impl Into<f64>) {
        let limit = rig.now() + secs(seconds);
        loop {
            rig.outcomes.retain(|_, (_, outcome)| !matches!(outcome, Outcome::Committed { .. }));
            let ours: Vec<_> = rig
                .outcomes
                .keys()
                .copied()
                .filter(|label| self.waiting.contains_key(label))
                .collect();
            for label in ours {
                let (coordinator, request) = self.waiting.remove(&label).unwrap();
                let (at, Outcome::Granted(grant)) = rig.outcomes.remove(&label).unwrap() else {
                    panic!("a wait without end was not granted");
                };
                let (input, output) = (request.input_tokens, request.max_output_tokens);
                let commit =
                    match !request.caller.is_empty() && request.caller == self.refused_caller {
                        true => answered(&grant.reservation_id, 401, &[]),
                        false => used(&grant.reservation_id, input, output),
                    };
                rig.at(coordinator).send(|validator| validator.validate_commit(commit));
                self.grants.push((at, request.caller.clone(), input + output));
                self.ask(rig, coordinator, request);
            }
            if !rig.step(limit) {
                return;
            }
        }
    }

    /// The tokens granted to a caller from `seconds` on.
    pub fn tokens(&self, caller: &str, seconds: u32) -> f64 {
        let theirs =
            self.grants.iter().filter(|(at, name, _)| name == caller && *at >= secs(seconds));
        theirs.map(|(.., tokens)| *tokens as f64).sum()
    }
}

/// The workload's calls, a second apart.
pub fn trace_of(workload: &quotapool_sim::Workload) -> quotapool_sim::trace::Trace {
    let rows =
        workload.calls.iter().enumerate().map(|(second, call)| {
            format!("{second},{},{}\n", call.input_tokens, call.output_tokens)
        });
    let text = "time,input_tokens,output_tokens\n".to_owned() + &String::from_iter(rows);
    quotapool_sim::trace::Trace::parse(&text, "").unwrap()
}

//! What the unit tests share: a reservation of 1,000 input tokens and a cap of 100, granted at 100 s.

use std::{sync::Arc, time::Duration};

use quotapool_admission::{Charge, CounterKey, Name, ReservationSpec, Scope, Time, Usage};

use crate::{
    clock::Now,
    record::{Record, ReservationState, Route},
};

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn get_now_at(time: Time) -> Now {
    Now { local: time, ledger: time, wall: time }
}

/// The pool's counter, the caller's in that pool, and the caller's daily one.
pub fn build_route() -> Arc<Route> {
    let [model, caller] = ["model", "caller"].map(|name| Name::new(name).unwrap());
    let keys = [
        (Scope::Pool(model.clone()), 60),
        (Scope::PoolCaller(model.clone(), caller.clone()), 60),
        (Scope::Caller(caller.clone()), 86_400),
    ];
    Route::new(
        &model,
        &caller,
        keys.map(|(scope, seconds)| CounterKey { scope, period: secs(seconds) }),
    )
}

pub fn build_open_record() -> Record {
    let route = build_route();
    let spec = ReservationSpec::new(route.model.clone(), route.caller.clone(), 1000, 100);
    Record::new(&spec, route, secs(100), secs(30))
}

/// It used 900 input and 50 output tokens, and was committed at 110 s.
pub fn build_committed_record() -> Record {
    let usage = Usage { input: 900, cached_input: 0, output: 50 };
    let charge = Charge { input: 900, output: 50 };
    let record = build_open_record();
    let committed =
        record.settle(get_now_at(secs(110)), ReservationState::Committed, charge, usage);
    Record { written_at: secs(110), ..committed }
}

use super::*;
use crate::testing::{build_call_by, build_id, secs};

/// Returns the caller that was served.
fn serve_next(queue: &mut Queue, get_share: impl Fn(&str) -> f64) -> String {
    let (caller, flow) = queue[Priority::Normal].list_flows().next().unwrap();
    let (caller, id) = (caller.to_string(), *flow.list_ids().next().unwrap());
    queue.advance_virtual_time(&id);
    queue.mark_dispatched(&id, get_share(&caller));
    queue.remove(&id);
    caller
}

/// Each letter is a call by the caller of that name.
fn build_queue(callers: &str) -> Queue {
    let mut queue = Queue::default();
    for (number, caller) in (0..).zip(callers.chars()) {
        queue.enqueue(build_id(number), &build_call_by(&caller.to_string(), 1), 2, secs(0));
    }
    queue
}

#[test]
fn flows_are_served_in_inverse_proportion_to_their_cost() {
    let mut queue = build_queue("aaaaaabbb");
    let get_share = |caller: &str| if caller == "a" { 0.01 } else { 0.025 };
    assert_eq!(String::from_iter((0..7).map(|_| serve_next(&mut queue, get_share))), "abaabaa");
}

#[test]
fn a_cost_expires_with_its_charge() {
    let mut queue = build_queue("aabbbb");
    let get_share = |caller: &str| if caller == "a" { 250.0 } else { 0.01 };
    assert_eq!(String::from_iter((0..3).map(|_| serve_next(&mut queue, get_share))), "abb");
    queue.clamp_virtual_times(|caller| if &**caller == "a" { 0.0 } else { 0.02 });
    assert_eq!(serve_next(&mut queue, get_share), "a");
}

#[test]
fn a_call_that_is_enqueued_again_within_a_maintenance_interval_keeps_its_position() {
    for (run_count, expected_second) in [(1, 0), (2, 9)] {
        let mut queue = build_queue("a");
        queue.remove_holder(&build_id(0), 2);
        (0..run_count).for_each(|_| queue.evict_old_positions());
        queue.enqueue(build_id(0), &build_call_by("a", 1), 3, secs(9));
        assert_eq!(queue.get(&build_id(0)).unwrap().get_enqueue_time(), secs(expected_second));
    }
}

#[test]
fn a_call_waits_for_as_long_as_any_coordinator_holds_it() {
    let mut queue = build_queue("a");
    queue.enqueue(build_id(0), &build_call_by("a", 1), 3, secs(9));
    queue.remove_holder(&build_id(0), 2);
    assert_eq!(queue.get(&build_id(0)).unwrap().get_enqueue_time(), secs(0));
    queue.remove_holder(&build_id(0), 3);
    assert_eq!((queue.len(), queue[Priority::Normal].waiter_count), (0, 0));
}

//! Stored format 1, which commit 97980f4 wrote.

use std::{collections::BTreeMap, time::Duration};

use bytes::Buf;
use quotapool_admission::{AdmissionController, Charge, ReservationSpec, Time, Usage};
use serde::Deserialize;

use crate::{
    record::{Flags, Record, ReservationState, Route, read_name, read_time},
    reservation::priority_from_number,
};

/// 0285e60 added this member while it took a team over from format 1.
const PLACEHOLDER_MEMBER: u32 = 1;

#[derive(Deserialize)]
struct Team {
    members: Members,
}

/// Lua encodes an empty table as an array, and one with the keys 1 to N too.
#[derive(Deserialize)]
#[serde(untagged)]
enum Members {
    ById(BTreeMap<u32, Member>),
    Sequence(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
struct Member {
    seen_at: u64,
}

pub(super) fn find_last_heartbeat(registry: &BTreeMap<&[u8], &[u8]>) -> Option<Time> {
    let team: Team = rmp_serde::from_slice(registry.get(&b"team"[..])?).ok()?;
    let Members::ById(members) = team.members else { return None };
    let coordinators = members.iter().filter(|(id, _)| **id != PLACEHOLDER_MEMBER);
    coordinators.map(|(_, member)| Time::from_millis(member.seen_at)).max()
}

/// The inner `None` is for a waiter, which its client sends again.
pub(super) fn decode_record(
    mut input: &[u8],
    admission: &AdmissionController,
) -> Option<Option<Record>> {
    let [input_tokens, used_input, output] = [(); 3].map(|()| input.try_get_u32_le().ok());
    let (input_tokens, used_input, output) = (input_tokens?, used_input?, output?);
    let state = match &*read_name(&mut input)? {
        "waiting" => return Some(None),
        "open" => ReservationState::Open,
        "expired" => ReservationState::Expired,
        "committed" => ReservationState::Committed,
        "unmeasured" => ReservationState::Unmeasured,
        "refused" => ReservationState::Refused,
        "cancelled" => ReservationState::Cancelled,
        _ => return None,
    };
    let ends_at = read_time(&mut input)?;
    let started_at = read_time(&mut input)?;
    let &[priority, background, uncapped] = input.split_off(..3)? else { return None };
    let output_cap = input.try_get_u32_le().ok()?;
    let _owner = input.try_get_u32_le().ok()?;
    let spec = ReservationSpec {
        is_uncapped: uncapped == 1,
        priority: priority_from_number(priority.into())?,
        is_background: background == 1,
        ..ReservationSpec::new(
            read_name(&mut input)?,
            read_name(&mut input)?,
            input_tokens,
            output_cap,
        )
    };
    let route = Route::new(&spec.model, &spec.caller, admission.list_counter_keys(&spec));
    let mut record =
        Record { state, ends_at, ..Record::new(&spec, route, started_at, Duration::ZERO) };
    record.flags.insert(Flags::HAS_RESPONSE);
    match state {
        ReservationState::Open => record.expected_output = output,
        ReservationState::Committed => {
            record.charge = Charge { input: used_input, output };
            record.usage = Usage { input: used_input, cached_input: 0, output };
        }
        ReservationState::Refused | ReservationState::Cancelled => {
            record.charge = Charge::default()
        }
        ReservationState::Expired | ReservationState::Unmeasured => {}
    }
    Some(Some(record))
}

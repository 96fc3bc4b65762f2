//! Stored format 2, which commit 0285e60 wrote.

use std::{collections::BTreeMap, time::Duration};

use bytes::Buf;
use quotapool_admission::{Amounts, Charge, CounterKey, Name, Priority, Scope, Time, Usage};

use crate::{
    ledger::{UsageCounts, UsageRow, counters::read_amounts},
    record::{Flags, Record, ReservationState, Route, read_time},
    reservation::Secret,
};

/// In the registry's `ledger` field.
const CLOCK_OFFSET_INDEX: usize = 78;
/// In a registry's `member ID` field, after the batch number.
const HEARTBEAT_INDEX: usize = 6;
/// A record's traits are its priority plus these.
const UNCAPPED_TRAIT: u8 = 4;
const BACKGROUND_TRAIT: u8 = 8;
const NONREFUNDABLE_TRAIT: u8 = 32;

type RegistryFields<'a> = BTreeMap<&'a [u8], &'a [u8]>;

pub(super) fn find_last_heartbeat(registry: &RegistryFields) -> Option<Time> {
    let members = registry.iter().filter(|(field, _)| field.starts_with(b"member "));
    members.filter_map(|(_, value)| read_time(&mut value.get(HEARTBEAT_INDEX..)?)).max()
}

pub(super) fn find_secret(registry: &RegistryFields) -> Option<Secret> {
    (*registry.get(&b"secret"[..])?).try_into().ok()
}

pub(super) fn find_clock_offset(registry: &RegistryFields) -> Option<i64> {
    Some(registry.get(&b"ledger"[..])?.get(CLOCK_OFFSET_INDEX..)?.try_get_f64_le().ok()? as i64)
}

/// Returns nothing for a counter's own field, whose totals follow from its buckets and its records.
pub(super) fn decode_bucket(
    field: &[u8],
    mut value: &[u8],
) -> Option<((CounterKey, Time), Amounts)> {
    let mut name = field.strip_prefix(b"b")?;
    let expires_at = read_time(&mut name)?;
    Some(((decode_counter_name(name)?, expires_at), read_amounts(&mut value)?))
}

/// Advances `input` past the record.
pub(super) fn decode_record(input: &mut &[u8]) -> Option<Record> {
    let state =
        *ReservationState::ALL.get(usize::from(input.try_get_u8().ok()?).checked_sub(1)?)?;
    let ends_at = read_time(input)?;
    let started_at = read_time(input)?;
    let &[is_untracked, has_response, traits] = input.split_off(..3)? else { return None };
    let numbers = Option::<Vec<u32>>::from_iter((0..9).map(|_| input.try_get_u32_le().ok()))?;
    let [
        input_tokens,
        output_cap,
        used_input,
        output,
        _owner,
        wait_ms,
        usage_input,
        cached_input,
        usage_output,
    ] = numbers[..]
    else {
        return None;
    };
    let mut encoded_route = read_with_length(input)?;
    let names = std::iter::from_fn(|| read_with_length(&mut encoded_route));
    let keys = Option::<Vec<CounterKey>>::from_iter(names.map(decode_counter_name))?;
    let Scope::PoolCaller(model, caller) = keys.get(1)?.scope.clone() else { return None };

    let mut flags = Flags::empty();
    flags.set(Flags::UNTRACKED, is_untracked == 1);
    flags.set(Flags::HAS_RESPONSE, has_response == 1);
    flags.set(Flags::UNCAPPED, traits & UNCAPPED_TRAIT > 0);
    flags.set(Flags::BACKGROUND, traits & BACKGROUND_TRAIT > 0);
    flags.set(Flags::CAP_IS_NONREFUNDABLE, traits & NONREFUNDABLE_TRAIT > 0);
    let or_reserved =
        |tokens, reserved| if tokens == 0 || is_untracked == 1 { reserved } else { tokens };
    let charge = match state {
        // An open record kept the output to charge at its expiry in `used_input`.
        ReservationState::Open => {
            Charge { input: input_tokens, output: or_reserved(used_input, output_cap) }
        }
        ReservationState::Committed => Charge { input: used_input, output },
        ReservationState::Expired | ReservationState::Unmeasured => Charge {
            input: or_reserved(used_input, input_tokens),
            output: or_reserved(output, output_cap),
        },
        ReservationState::Refused | ReservationState::Cancelled => Charge::default(),
    };
    let is_open = state == ReservationState::Open;
    let has_input = usage_input > 0 || state == ReservationState::Committed;
    Some(Record {
        state,
        priority: Priority::HIGHEST_FIRST
            .into_iter()
            .find(|each| *each as u8 == traits % UNCAPPED_TRAIT)?,
        flags,
        created_at: started_at,
        started_at,
        ends_at,
        written_at: started_at,
        usage_second: if is_open { 0 } else { ends_at.as_secs() as u32 },
        input_tokens,
        output_cap,
        expected_output: if is_open { output } else { 0 },
        charge,
        owner: 0,
        wait_time: Duration::from_millis(wait_ms.into()),
        usage: Usage {
            input: if has_input { usage_input } else { input_tokens },
            cached_input,
            output: usage_output,
        },
        route: Route::new(&model, &caller, keys),
    })
}

/// Reads an item of the usage list, which is records that each follow a `+` or a `-`. That list outlives the
/// other keys, so it is read when it is rolled up. Returns nothing for an item of the present format.
pub(crate) fn decode_usage(mut item: &[u8]) -> Option<Vec<UsageRow>> {
    let mut rows = Vec::new();
    while let Ok(mark) = item.try_get_u8() {
        let sign = match mark {
            b'+' => 1,
            b'-' => -1,
            _ => return None,
        };
        let record = decode_record(&mut item)?;
        rows.extend(record.get_usage().map(|usage| UsageRow {
            second: record.usage_second,
            model: record.route.model.clone(),
            caller: record.route.caller.clone(),
            counts: UsageCounts::of_call(usage, sign),
        }));
    }
    Some(rows)
}

fn read_with_length<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u16_le().ok()?;
    input.split_off(..length.into())
}

fn decode_counter_name(name: &[u8]) -> Option<CounterKey> {
    let mut input = name.strip_prefix(b"m")?;
    let period_ms = input.try_get_u32_le().ok().filter(|period_ms| *period_ms > 0)?;
    let _bucket_width = input.try_get_u32_le().ok()?;
    let tag = input.try_get_u8().ok()?;
    let text = str::from_utf8(input).ok()?;
    let to_name = |text| Name::new(text).ok();
    let scope = match tag {
        b'p' => Scope::Pool(to_name(text)?),
        b's' => Scope::SeparateLimit(to_name(text)?),
        b'h' => Scope::HighPriority(to_name(text)?),
        b'c' => {
            let (model, caller) = text.split_once('\0')?;
            Scope::PoolCaller(to_name(model)?, to_name(caller)?)
        }
        b't' => Scope::Caller(to_name(text)?),
        b'b' => Scope::Background,
        _ => return None,
    };
    Some(CounterKey { scope, period: Duration::from_millis(period_ms.into()) })
}

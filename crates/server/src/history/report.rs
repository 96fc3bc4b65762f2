//! Answers a question about usage, from the history of each team that it covers.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use futures_util::future::try_join_all;
use jiff::Timestamp;
use quotapool_admission::Time;
use quotapool_coordinator::request::parse_duration;
use quotapool_proto::{GetUsageRequest, GetUsageResponse, UsageRow};

use super::{Counts, Period, Ring, wall_time};
use crate::{Coordinator, Error, RequestValidator};

const KEYS: [&str; 5] = ["team", "model", "caller", "day", "hour"];
const WEEK: Duration = Duration::from_hours(7 * 24);
const MAX_ROWS: usize = 500_000;

/// By time, and then by team, model and caller. Many small tables are quicker than one large one.
type Sums<'a> = BTreeMap<Time, HashMap<[&'a str; 3], Counts>>;

impl Coordinator {
    pub(crate) async fn usage(
        &self,
        validator: &RequestValidator,
        request: GetUsageRequest,
    ) -> Result<GetUsageResponse, Error> {
        let teams = validator.list_visible_teams(&request.team)?;
        let since = request.since.map_or(Ok(WEEK), |since| parse_duration("since", since))?;
        if let Some(key) = request.by.iter().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(Error::invalid_argument(format!(
                "usage is not kept by \"{key:.64}\"; use {}",
                KEYS.join(", ")
            )));
        }
        let [by_team, by_model, by_caller, by_day, by_hour] =
            KEYS.map(|key| request.by.iter().any(|asked| asked == key));
        let ring = if since <= WEEK { Ring::HOURS } else { Ring::DAYS };
        if by_hour && ring != Ring::HOURS {
            return Err(Error::invalid_argument(
                "hours are kept for a week; ask for 7d or less, or go by day",
            ));
        }
        let last = ring.number_at(wall_time());
        let numbers =
            ring.number_at(wall_time().saturating_sub(since)).max(last + 1 - ring.length)..=last;
        let stored = try_join_all(teams.iter().map(async |team| {
            let periods = self.team(team)?.history.periods(ring, numbers.clone()).await;
            periods.map_err(|error| Error::unavailable(format!("history is out of reach: {error}")))
        }))
        .await?;
        let first = *numbers.start();
        // A year of many callers takes long enough to hold up grants.
        let rows = tokio::task::spawn_blocking(move || {
            let by_time = [(by_hour, Ring::HOURS), (by_day, Ring::DAYS)]
                .into_iter()
                .find(|(is_asked, _)| *is_asked);
            let (mut sums, mut rows) = (Sums::new(), 0);
            for (team, periods) in teams.iter().zip(&stored) {
                let periods = periods.iter().map(|stored| Period::decode(stored));
                for period in periods.filter(|period| numbers.contains(&period.number)) {
                    let start = ring.start_of(period.number);
                    let time = by_time
                        .map_or(Time::ZERO, |(_, unit)| unit.start_of(unit.number_at(start)));
                    let sums = sums.entry(time).or_insert_with(|| {
                        HashMap::with_capacity(if by_caller { period.rows.len() } else { 0 })
                    });
                    let known = sums.len();
                    for (model, caller, counts) in period.rows {
                        let names = [(by_team, &**team), (by_model, model), (by_caller, caller)];
                        *sums
                            .entry(names.map(|(is_asked, name)| if is_asked { name } else { "" }))
                            .or_default() += counts;
                    }
                    rows += sums.len() - known;
                    if rows > MAX_ROWS {
                        let message = format!(
                            "that is over {MAX_ROWS} rows; ask for a shorter time, or fewer keys"
                        );
                        return Err(Error::invalid_argument(message));
                    }
                }
            }
            Ok(sorted_rows(sums, by_day, by_hour))
        });
        Ok(GetUsageResponse {
            rows: rows.await.map_err(|error| Error::internal(error.to_string()))??,
            from: Some((std::time::UNIX_EPOCH + ring.start_of(first)).into()),
            warning: self.history_warning().await.into(),
        })
    }
}

fn sorted_rows(sums: Sums, by_day: bool, by_hour: bool) -> Vec<UsageRow> {
    let of_each_time = sums.into_iter().flat_map(|(time, sums)| {
        let (start, mut sums) = (Timestamp::UNIX_EPOCH + time, Vec::from_iter(sums));
        sums.sort_unstable_by_key(|(names, counts)| (Reverse(counts.sum_tokens()), *names));
        let [day, hour] = [(by_day, "%F"), (by_hour, "%FT%H:00Z")].map(|(is_asked, format)| {
            if is_asked { start.strftime(format).to_string() } else { String::new() }
        });
        sums.into_iter().map(move |([team, model, caller], counts)| UsageRow {
            team: team.to_string(),
            model: model.to_string(),
            caller: caller.to_string(),
            day: day.clone(),
            hour: hour.clone(),
            requests: counts.requests.max(0) as u64,
            input_tokens: counts.input.max(0) as u64,
            cached_input_tokens: counts.cached_input.max(0) as u64,
            output_tokens: counts.output.max(0) as u64,
        })
    });
    of_each_time.collect()
}

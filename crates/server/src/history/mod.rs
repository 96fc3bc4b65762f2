//! A team's history of usage and incidents, through `lua/history.lua`.
//!
//! The ledger logs each call's usage in the step that settles it. Any coordinator then files the log
//! into periods, and takes it off in the same step, so that a call is counted once whoever dies when.

mod incidents;
mod log;
mod period;
mod report;

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, UNIX_EPOCH},
};

use futures_util::FutureExt;
use prost::Message;
use quotapool_admission::Time;
pub(crate) use quotapool_coordinator::ledger::UsageCounts as Counts;
use quotapool_coordinator::ledger::{Key, Script, ScriptCall, StoreError, decode_usage};
use quotapool_proto::Incident;
use quotapool_store::Store;
use serde_bytes::ByteBuf;
use tokio::sync::Notify;

use self::incidents::{DAY_MS, Incidents};
pub(crate) use self::{
    incidents::incident,
    period::{OTHERS, Period, Ring},
};

const LIFE: Duration = Duration::from_hours(400 * 24);
/// This field changes with each filing, so that two coordinators cannot file the same items.
const FILING_FIELD: &str = "filing";
const FILING_INTERVAL: Duration = Duration::from_secs(5);
const INCIDENT_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps the script call that ends a filing short.
const MAX_ITEMS_PER_FILING: usize = 2048;
/// The script gives at least so many items, unless the log ends first.
const ITEMS_AT_ONCE: usize = 16;

pub(crate) fn wall_time() -> Time {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(crate) struct History {
    store: Store,
    keys: Arc<[String]>,
    unsent: Mutex<Incidents>,
    has_usage: Notify,
    has_incidents: Notify,
    filing: tokio::sync::Mutex<()>,
}

impl History {
    pub fn new(store: Store, team: &str) -> Self {
        let (unsent, has_usage, has_incidents, filing) = Default::default();
        Self {
            store,
            keys: [Key::History, Key::Usage].map(|key| key.format_name(team)).into(),
            unsent,
            has_usage,
            has_incidents,
            filing,
        }
    }

    pub fn note_usage(&self) {
        self.has_usage.notify_one();
    }

    pub fn note(&self, incident: Incident) {
        self.unsent().add(incident);
        self.has_incidents.notify_one();
    }

    /// Never ends. An idle team costs it nothing.
    pub async fn keep(&self) {
        tokio::join!(
            repeat(&self.has_usage, FILING_INTERVAL, || self.file()),
            repeat(&self.has_incidents, INCIDENT_INTERVAL, || self.send_incidents()),
        );
    }

    /// Files all that the ledger has logged so far.
    async fn file(&self) -> Result<(), StoreError> {
        let _turn = self.filing.lock().await;
        while self.file_some().await? {}
        Ok(())
    }

    /// Returns whether there may be more.
    async fn file_some(&self) -> Result<bool, StoreError> {
        let mut items = self.call(["unfiled", FILING_FIELD, "0"]).await?;
        let (stamp, mut last_page) = (items.remove(0), items.len());
        while items.len() < MAX_ITEMS_PER_FILING && last_page >= ITEMS_AT_ONCE {
            let mut page = self.call(["unfiled", FILING_FIELD, &items.len().to_string()]).await?;
            if page.remove(0) != stamp {
                return Ok(true);
            }
            last_page = page.len();
            items.extend(page);
        }
        let items = Vec::from_iter(items.iter().map(|item| decode_usage(item)));
        let (periods, taken) = log::sum_by_period(&items);
        if taken == 0 {
            return Ok(false);
        }
        let fields = Vec::from_iter(periods.keys().map(|(ring, number)| ring.field(*number)));
        let stored = self.read(&fields).await?;
        let mut values = HashMap::from([(FILING_FIELD, Vec::from(rand::random::<[u8; 8]>()))]);
        for ((((ring, number), rows), field), stored) in
            periods.into_iter().zip(&fields).zip(&stored)
        {
            // Two of the periods may be a turn of the ring apart.
            let stored = values.get(&**field).map_or(&stored[..], Vec::as_slice);
            let value = Period::decode(stored).with_rows(ring, number, rows);
            values.extend(value.map(|value| (&**field, value)));
        }
        let was_first = self.write((FILING_FIELD, &stamp), taken, values).await?;
        Ok(!was_first || taken < items.len() || items.len() >= MAX_ITEMS_PER_FILING)
    }

    /// The stored values of these periods. One of another number is from an earlier turn of the ring.
    pub async fn periods(
        &self,
        ring: Ring,
        numbers: RangeInclusive<u64>,
    ) -> Result<Vec<ByteBuf>, StoreError> {
        self.file().await?;
        self.read(&Vec::from_iter(numbers.map(|number| ring.field(number)))).await
    }

    pub async fn send_incidents(&self) -> Result<(), StoreError> {
        let new = std::mem::take(&mut *self.unsent()).all;
        let day = wall_time().as_millis() as u64 / DAY_MS;
        let field = [incidents::field(day)];
        let send = async {
            loop {
                let stored = self.read(&field).await?.remove(0);
                let mut all = Incidents::of_day(&stored, day);
                new.iter().rev().for_each(|incident| all.add(incident.clone()));
                if self
                    .write(
                        (&field[0], &stored),
                        0,
                        HashMap::from([(&*field[0], all.encode_to_vec())]),
                    )
                    .await?
                {
                    return Ok(());
                }
            }
        };
        let result = if new.is_empty() { Ok(()) } else { send.await };
        result.inspect_err(|_| new.iter().rev().for_each(|incident| self.note(incident.clone())))
    }

    /// The latest first. With Redis out of reach, they are only those that it has yet to hear of.
    pub async fn incidents_since(&self, since: Time, is_reachable: bool) -> Vec<Incident> {
        let since_ms = since.as_millis() as u64;
        let days = since_ms / DAY_MS..=wall_time().as_millis() as u64 / DAY_MS;
        let fields = Vec::from_iter(days.clone().map(incidents::field).filter(|_| is_reachable));
        let stored = self.read(&fields).await.unwrap_or_default();
        let mut of_days = Vec::from_iter(
            stored.iter().zip(days).map(|(stored, day)| Incidents::of_day(stored, day)),
        );
        let mut latest = of_days.pop().unwrap_or_default();
        self.unsent().all.iter().rev().for_each(|incident| latest.add(incident.clone()));
        let all = of_days.into_iter().chain([latest]).rev().flat_map(|day| day.all);
        all.filter(|incident| incident.until_ms >= since_ms).collect()
    }

    fn unsent(&self) -> MutexGuard<'_, Incidents> {
        self.unsent.lock().expect("no holder panics")
    }

    async fn read(&self, fields: &[String]) -> Result<Vec<ByteBuf>, StoreError> {
        let mut values = Vec::new();
        while values.len() < fields.len() {
            let arguments = Vec::from_iter(
                ["read"].into_iter().chain(fields[values.len()..].iter().map(String::as_str)),
            );
            values.extend(self.call(arguments).await?);
        }
        Ok(values)
    }

    /// Returns whether the guard's field still had its value, and so whether anything was written.
    async fn write(
        &self,
        (field, value): (&str, &[u8]),
        filed_items: usize,
        values: HashMap<&str, Vec<u8>>,
    ) -> Result<bool, StoreError> {
        let [life, filed_items] = [LIFE.as_millis().to_string(), filed_items.to_string()];
        let mut arguments: Vec<Vec<u8>> = vec![
            b"write".into(),
            field.into(),
            value.into(),
            life.into_bytes(),
            filed_items.into_bytes(),
        ];
        arguments.extend(values.into_iter().flat_map(|(field, value)| [field.into(), value]));
        Ok(!self.call(arguments).await?.is_empty())
    }

    async fn call(
        &self,
        arguments: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Vec<ByteBuf>, StoreError> {
        let arguments = arguments.into_iter().collect();
        // Boxed, or the types of the futures above this nest too deeply for the compiler.
        let reply = self
            .store
            .run_script(ScriptCall { script: Script::History, keys: self.keys.clone(), arguments })
            .boxed()
            .await?;
        rmp_serde::from_slice(&reply)
            .map_err(|error| StoreError::new(format!("the history's reply is unreadable: {error}")))
    }
}

async fn repeat<F: Future<Output = Result<(), StoreError>>>(
    news: &Notify,
    after: Duration,
    work: impl Fn() -> F,
) {
    loop {
        news.notified().await;
        tokio::time::sleep(after).await;
        if let Err(error) = work().await {
            tracing::debug!(%error, "history was not saved; trying again");
            news.notify_one();
        }
    }
}

//! One worker: reserve if there is a coordinator, send, and back off on a 429.

use std::sync::Arc;
use std::time::Duration;

use quotapool_client::{Client, Error, Request, Reservation};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::provider::{Answer, Call, GatewayRoute, read_usage};
use super::{FleetError, Run};
use crate::backoff;

pub(super) struct Worker {
    pub run: Arc<Run>,
    pub caller: String,
    pub coordinator: Option<Client>,
    pub rng: StdRng,
}

enum Attempt {
    Completed,
    RateLimited { retry_after: Duration },
    OutOfTime,
}

impl Worker {
    pub async fn work(mut self) -> Result<(), FleetError> {
        sleep(self.run.scaled(self.run.fleet.ramp_up).mul_f64(self.rng.random())).await;
        let mut previous = None;
        while Instant::now() < self.run.deadline {
            let call = self.run.take_next_call(previous);
            previous = Some(call.turn);
            if !call.spec.think_time.is_zero() {
                let ready_at = Instant::now() + self.run.scaled(call.spec.think_time);
                if ready_at >= self.run.deadline {
                    break;
                }
                sleep_until(ready_at).await;
            }
            self.call_with_retries(call).await?;
            if self.run.fleet.is_burst {
                break;
            }
        }
        Ok(())
    }

    async fn call_with_retries(&mut self, call: Call) -> Result<(), FleetError> {
        let asked = Instant::now();
        for attempt in 1.. {
            match self.attempt(call, asked).await? {
                Attempt::Completed => return Ok(()),
                Attempt::OutOfTime => {
                    self.run.statistics().still_waiting += 1;
                    return Ok(());
                }
                Attempt::RateLimited { retry_after } => {
                    let Some(delay) =
                        backoff::delay(attempt, self.run.window, retry_after, &mut self.rng)
                    else {
                        break;
                    };
                    sleep_until((Instant::now() + delay).min(self.run.deadline)).await;
                }
            }
        }
        self.run.statistics().failed += 1;
        Ok(())
    }

    async fn attempt(&mut self, call: Call, asked: Instant) -> Result<Attempt, FleetError> {
        let reservation = match &self.coordinator {
            None => None,
            Some(client) => match timeout_at(self.run.deadline, self.reserve(client, call)).await {
                Ok(reserved) => Some(reserved?),
                Err(_) => return Ok(Attempt::OutOfTime),
            },
        };
        if Instant::now() >= self.run.deadline {
            if let Some(reservation) = reservation {
                reservation.cancel().await?;
            }
            return Ok(Attempt::OutOfTime);
        }

        let mut waited = asked.elapsed();
        let gateway = self.run.fleet.gateways.choose(&mut self.rng);
        let route = gateway.map(|origin| GatewayRoute { origin, caller: &self.caller });
        let sending = self.run.provider.send(call, route);
        // A call may be queued in a gateway, which must not send it after the deadline.
        let answer = match gateway {
            Some(_) => timeout_at(self.run.deadline, sending).await,
            None => Ok(sending.await),
        };
        let Ok(answer) = answer else { return Ok(Attempt::OutOfTime) };
        match answer? {
            Answer::Accepted { head, stream } => {
                let queued_ms =
                    head.header("x-quotapool-queued-ms").and_then(|text| text.parse().ok());
                waited += Duration::from_millis(queued_ms.unwrap_or(0));
                self.run.statistics().accepted(call.spec.input_tokens, waited);
                if let Some(reservation) = &reservation {
                    reservation.report(head);
                }
                let usage = read_usage(stream).await?;
                if let Some(reservation) = reservation {
                    reservation.commit(usage).await?;
                }
                Ok(Attempt::Completed)
            }
            Answer::RateLimited(response) => {
                let seconds = response.headers.get("retry-after").and_then(|s| s.parse().ok());
                if let Some(reservation) = reservation {
                    reservation.settle(None, Some(response)).await?;
                }
                Ok(Attempt::RateLimited { retry_after: Duration::from_secs(seconds.unwrap_or(0)) })
            }
        }
    }

    /// Waits for a grant that is still fresh enough to send.
    async fn reserve(&self, client: &Client, call: Call) -> Result<Reservation, Error> {
        let fleet = &self.run.fleet;
        loop {
            let mut request = Request::new(&fleet.model, call.spec.input_tokens, call.output_cap)
                .session_id(call.get_session_id().unwrap_or_default())
                .caller(&self.caller)
                .priority(fleet.priority);
            if let Some(team) = &fleet.team {
                request = request.team(team);
            }
            match client.reserve(request).await {
                Ok(reservation) if reservation.is_late() => reservation.cancel().await?,
                Err(Error::Denied { retry_after, .. }) => sleep(retry_after).await,
                outcome => return outcome,
            }
        }
    }
}

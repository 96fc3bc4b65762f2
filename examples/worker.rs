//! A Rust worker whose `reqwest` calls share the team's pool, by way of one middleware.
//!
//! `MODEL_API_KEY=… cargo run -p quotapool-tests --bin example-worker -- COORDINATOR_URL BASE_URL`

use std::{env, error::Error};

use quotapool_client::{Client, http::Meter};
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [coordinator, base_url] = <[String; 2]>::try_from(Vec::from_iter(env::args().skip(1)))
        .map_err(|_| "give the coordinator's URL and the provider's base URL")?;

    let client = Client::connect(&coordinator).await?;
    let http = Meter::new(client.clone()).caller("rust-worker").into_client()?;

    let body = json!({ "model": "muse-wonder-1.0", "input": "Name three rivers." });
    let request =
        http.post(format!("{base_url}/responses")).bearer_auth(env::var("MODEL_API_KEY")?);
    let response = request.json(&body).send().await?.error_for_status()?;
    println!("usage: {}", response.json::<Value>().await?["usage"]);

    // Commits are not waited for, so see the last one off before exiting.
    Ok(client.check().await?)
}

//! Recorded replies: the usage that a gateway records for them, and the fields of the mock's own usage.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::Result;
use quotapool_client::proto::GetUsageRequest;
use quotapool_mock::{RunningMock, Settings, test_headers};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Comparison, Disagreement, read_json_lines,
    upstream::{RecordedReply, ReplayStack, build_http_client, parse_vendor},
};

const COMMIT_DELAY: Duration = Duration::from_millis(500);
/// The fields of `usage` that decide a charge.
const CHARGED_FIELDS: [&str; 9] = [
    "/input_tokens",
    "/output_tokens",
    "/prompt_tokens",
    "/completion_tokens",
    "/cache_read_input_tokens",
    "/cache_creation_input_tokens",
    "/input_tokens_details/cached_tokens",
    "/prompt_tokens_details/cached_tokens",
    "/iterations/0/type",
];

#[derive(Deserialize)]
struct Recording {
    provider: String,
    path: String,
    query: Option<String>,
    request: Value,
    content_type: String,
    response: Value,
}

/// Input, cached input and output, by model.
type UsageByModel = BTreeMap<String, [u64; 3]>;

impl Recording {
    fn get_body(&self) -> String {
        self.response.as_str().map_or_else(|| self.response.to_string(), Into::into)
    }

    fn get_target(&self) -> String {
        format!("{}?{}", self.path, self.query.as_deref().unwrap_or_default())
    }

    fn get_model(&self) -> &str {
        let deployment =
            self.path.strip_prefix("/openai/deployments/").and_then(|rest| rest.split('/').next());
        deployment.or(self.request["model"].as_str()).unwrap_or_default()
    }

    /// By the providers' documentation, with no code of the gateway's.
    fn compute_expected_usage(&self) -> UsageByModel {
        let usage = merge_usage(&self.get_body());
        let iterations = usage["iterations"].as_array().filter(|iterations| !iterations.is_empty());
        let mut by_model = UsageByModel::new();
        for part in iterations.map_or(std::slice::from_ref(&usage), Vec::as_slice) {
            let sum_fields = |fields: &[&str]| {
                fields.iter().filter_map(|field| part.pointer(field)?.as_u64()).sum::<u64>()
            };
            let counts = [
                sum_fields(&[
                    "/input_tokens",
                    "/prompt_tokens",
                    "/cache_read_input_tokens",
                    "/cache_creation_input_tokens",
                ]),
                sum_fields(&[
                    "/cache_read_input_tokens",
                    "/input_tokens_details/cached_tokens",
                    "/prompt_tokens_details/cached_tokens",
                ]),
                sum_fields(&["/output_tokens", "/completion_tokens"]),
            ];
            let advisor = part["model"].as_str().filter(|_| part["type"] == "advisor_message");
            let total = by_model.entry(advisor.unwrap_or(self.get_model()).into()).or_default();
            *total = [0, 1, 2].map(|index| total[index] + counts[index]);
        }
        by_model.retain(|_, counts| *counts != [0; 3]);
        by_model
    }
}

/// The usage of a whole body, or the latest value of each of its fields in a stream.
fn merge_usage(body: &str) -> Value {
    let events = body.lines().filter_map(|line| line.strip_prefix("data:"));
    let mut merged = serde_json::Map::new();
    for json in events.chain([body]).filter_map(|text| serde_json::from_str::<Value>(text).ok()) {
        let usages =
            ["/usage", "/response/usage", "/message/usage"].map(|field| json.pointer(field));
        let fields = usages.into_iter().flatten().filter_map(Value::as_object).flatten();
        merged.extend(
            fields
                .filter(|(_, value)| !value.is_null())
                .map(|(name, value)| (name.clone(), value.clone())),
        );
    }
    merged.into()
}

pub(super) async fn compare_replies(path: &Path) -> Result<[Comparison; 2]> {
    let recordings = read_json_lines::<Recording>(path)?;
    let (mut of_gateway, mut of_mock) = (Vec::new(), Vec::new());
    for provider in BTreeSet::from_iter(recordings.iter().map(|recording| &recording.provider)) {
        of_gateway.extend(compare_recorded_usage(provider, &recordings).await?);
    }
    for (index, recording) in recordings.iter().enumerate() {
        of_mock.extend(compare_usage_fields(index + 1, recording).await?);
    }
    let row_count = recordings.len();
    Ok([
        Comparison {
            title: "Replies and the gateway's usage".into(),
            row_count,
            disagreements: of_gateway,
        },
        Comparison {
            title: "Replies and the mock's usage fields".into(),
            row_count,
            disagreements: of_mock,
        },
    ])
}

async fn compare_recorded_usage(
    provider: &str,
    recordings: &[Recording],
) -> Result<Vec<Disagreement>> {
    let replies = recordings.iter().map(|recording| RecordedReply {
        headers: [("content-type".into(), recording.content_type.clone())].into(),
        body: recording.get_body(),
    });
    let stack = ReplayStack::start(provider, replies.collect()).await?;
    let mut replayed = Vec::new();
    for (index, recording) in
        recordings.iter().enumerate().filter(|(_, recording)| recording.provider == provider)
    {
        let body = stack.send_request(index, &recording.get_target(), &recording.request).await?;
        replayed.push((index, recording, body == recording.get_body()));
    }
    tokio::time::sleep(COMMIT_DELAY).await;
    let request =
        GetUsageRequest { by: vec!["model".into(), "caller".into()], ..Default::default() };
    let rows = stack.client.usage(request).await?.rows;
    let disagreements = replayed.into_iter().filter_map(|(index, recording, is_unchanged)| {
        let own_rows = rows.iter().filter(|row| row.caller == index.to_string());
        let recorded = UsageByModel::from_iter(
            own_rows.map(|row| (row.model.clone(), [row.input_tokens, row.cached_input_tokens, row.output_tokens])),
        );
        let expected = recording.compute_expected_usage();
        let detail = format!("the reply has {expected:?}, usage has {recorded:?}, and is_body_unchanged={is_unchanged}");
        (recorded != expected || !is_unchanged).then_some(Disagreement { line: index + 1, detail, cause: None })
    });
    Ok(disagreements.collect())
}

async fn compare_usage_fields(line: usize, recording: &Recording) -> Result<Option<Disagreement>> {
    let mock = RunningMock::start(Settings::of(
        parse_vendor(&recording.provider)?,
        &[recording.get_model()],
    ))
    .await?;
    let mut body = recording.request.clone();
    // The mock never stored the response that it names.
    body.as_object_mut().and_then(|fields| fields.remove("previous_response_id"));
    let request = build_http_client()?.post(mock.url() + &recording.get_target()).json(&body);
    let response = request.header(test_headers::DURATION_MS, 0).send().await?;
    let status = response.status();
    let (of_mock, recorded) =
        (merge_usage(&response.text().await?), merge_usage(&recording.get_body()));
    let is_missing =
        |field: &&str| recorded.pointer(field).is_some() && of_mock.pointer(field).is_none();
    let missing = Vec::from_iter(CHARGED_FIELDS.into_iter().filter(is_missing));
    let cause = match (status.as_u16(), &missing[..]) {
        (200, []) => return Ok(None),
        (200, ["/iterations/0/type"]) => {
            Some("The mock runs no compaction or advisor, and lists no iterations")
        }
        (404 | 405, _) => Some("The mock serves only Responses, Chat and Messages"),
        _ => None,
    };
    let detail = format!("{} gets {status} from the mock, without {missing:?}", recording.path);
    Ok(Some(Disagreement { line, detail, cause }))
}

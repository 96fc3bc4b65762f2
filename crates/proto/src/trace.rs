//! Carries an OpenTelemetry trace between processes, as a W3C `traceparent`.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The current span's `traceparent`, or nothing if no trace is being recorded.
pub fn current() -> String {
    let (span, mut carrier) = (Span::current(), HashMap::new());
    if !span.is_none() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    }
    carrier.remove("traceparent").unwrap_or_default()
}

/// Makes a span that has yet to be entered part of another process's trace.
pub fn continue_from(span: &Span, traceparent: &str) {
    if !traceparent.is_empty() {
        let carrier = HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]);
        // Fails only when nothing records traces here.
        span.set_parent(TraceContextPropagator::new().extract(&carrier)).ok();
    }
}

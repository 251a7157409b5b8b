//! Gives each call a span, one log line and its place in the metrics. It never sees a request's
//! body, and so never a secret.

use std::task::{Context, Poll};
use std::time::Instant;

use futures::future::BoxFuture;
use tonic::{Code, Status};
use tower::{Layer, Service};
use tracing::Instrument;

use crate::metrics::METRICS;

#[derive(Clone)]
pub struct LogLayer;

impl<S> Layer<S> for LogLayer {
    type Service = Logged<S>;

    fn layer(&self, inner: S) -> Logged<S> {
        Logged(inner)
    }
}

#[derive(Clone)]
pub struct Logged<S>(S);

impl<S, Q, A> Service<http::Request<Q>> for Logged<S>
where
    S: Service<http::Request<Q>, Response = http::Response<A>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Q>) -> Self::Future {
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        // At the highest level, so that the span is there whenever its line is.
        let span = tracing::error_span!("call", method, subject = tracing::field::Empty);
        let mut line = Line {
            span: span.clone(),
            started: Instant::now(),
            method: method.into(),
            status: None,
        };
        let answer = span.in_scope(|| self.0.call(request));
        let logged = async move {
            let response = answer.await?;
            // Only an error has its status in the headers.
            line.finish(
                Status::from_header_map(response.headers()).unwrap_or_else(|| Status::ok("")),
            );
            Ok(response)
        };
        Box::pin(logged.instrument(span))
    }
}

/// Calls that are polled for ever. Their successes would drown the rest, so they log at debug
/// level.
fn is_routine(method: &str) -> bool {
    method.ends_with("Capabilities") && !method.starts_with("Validate")
        || method.ends_with("Health")
        || matches!(
            method,
            "Probe" | "GetCapacity" | "NodeGetVolumeStats" | "Describe" | "Survey" | "Place"
        )
}

/// Logs when it is dropped, so that a call whose caller gave up gets its line too.
struct Line {
    span: tracing::Span,
    started: Instant,
    method: String,
    status: Option<Status>,
}

impl Line {
    fn finish(&mut self, status: Status) {
        self.status = Some(status);
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let _entered = self.span.enter();
        let status = self
            .status
            .take()
            .unwrap_or_else(|| Status::cancelled("the caller gave up; any work goes on"));
        let code = status.code();
        let ms = (self.started.elapsed().as_secs_f64() * 1e5).round() / 100.0;
        // Only then can the name be a caller's invention, and there must be a limit to the number
        // of series.
        let method = if code == Code::Unimplemented { "unknown" } else { &self.method };
        let labels = [("method", method.into()), ("code", format!("{code:?}"))];
        METRICS.calls.get_or_create(&labels).observe(self.started.elapsed().as_secs_f64());
        match code {
            Code::Ok if is_routine(&self.method) => tracing::debug!(?code, ms, "finished"),
            Code::Ok => tracing::info!(?code, ms, "finished"),
            _ => tracing::warn!(?code, ms, error = status.message(), "failed"),
        }
    }
}

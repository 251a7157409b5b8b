//! Counts a server's calls, so that it can stop when they have ended.
//!
//! By itself a server waits for its connections to close, and a client that is idle never lets that
//! happen.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tower::{Layer, Service};

/// Time for the last answer to be written to its socket.
const LINGER: Duration = Duration::from_millis(250);

/// A layer that knows how many calls are under way.
#[derive(Clone, Default)]
pub struct Calls(watch::Sender<usize>);

impl Calls {
    /// Runs `server` until it ends, or until `stop` has come and no call is under way.
    pub async fn drive<E>(
        &self,
        server: impl Future<Output = Result<(), E>>,
        stop: &CancellationToken,
    ) -> Result<(), E> {
        let drained = async {
            stop.cancelled().await;
            let mut count = self.0.subscribe();
            loop {
                _ = count.wait_for(|count| *count == 0).await;
                if tokio::time::timeout(LINGER, count.changed()).await.is_err() {
                    return Ok(());
                }
            }
        };
        tokio::select! { outcome = server => outcome, outcome = drained => outcome }
    }

    fn begin(&self) -> Call {
        self.0.send_modify(|count| *count += 1);
        Call(self.clone())
    }
}

struct Call(Calls);

impl Drop for Call {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}

impl<S> Layer<S> for Calls {
    type Service = Counted<S>;

    fn layer(&self, inner: S) -> Counted<S> {
        Counted { inner, calls: self.clone() }
    }
}

#[derive(Clone)]
pub struct Counted<S> {
    inner: S,
    calls: Calls,
}

impl<S, Q, A> Service<Q> for Counted<S>
where
    S: Service<Q, Response = http::Response<A>, Future: Send + 'static>,
{
    type Response = http::Response<Answer<A>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Q) -> Self::Future {
        let call = self.calls.begin();
        let response = self.inner.call(request);
        Box::pin(async move { Ok(response.await?.map(|body| Answer { body, _call: call })) })
    }
}

/// A call lasts until the end of its answer, which may be a stream.
pub struct Answer<B> {
    body: B,
    _call: Call,
}

impl<B: Body + Unpin> Body for Answer<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

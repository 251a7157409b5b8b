//! Joins a node's blocking work to the peer API's streams.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};
use tracing::Instrument;

use super::proto::{self, GroupProgress, GroupStep};
use super::{Error, NodeClient, Result, Tls};
use crate::node::{self, Barrier, Chunks, Remote};
use crate::pool::Record;

pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

/// Sends from a blocking thread.
pub struct Emitter<T> {
    sender: mpsc::Sender<Result<T, Status>>,
    stopping: CancellationToken,
}

impl<T> Emitter<T> {
    /// Waits while the receiver is behind. Returns false once it has gone, or the node is stopping.
    pub fn emit(&self, message: T) -> bool {
        let send = self.stopping.run_until_cancelled(self.sender.send(Ok(message)));
        matches!(futures::executor::block_on(send), Some(Ok(())))
    }
}

/// The messages that `work` emits, and then its last one or its error.
pub fn outgoing<T: Send + 'static, F>(
    stopping: CancellationToken,
    work: impl FnOnce(Emitter<T>) -> F,
) -> Outgoing<T>
where
    F: Future<Output = Result<Option<T>>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(2);
    let work = work(Emitter { sender: sender.clone(), stopping });
    let finish = async move {
        let outcome = work.await.inspect_err(|error| tracing::warn!(%error, "stream failed"));
        if let Some(last) = outcome.map_err(Error::into_answer).transpose() {
            _ = sender.send(last).await;
        }
    };
    tokio::spawn(finish.in_current_span());
    ReceiverStream::new(receiver).boxed()
}

/// Reports each phase to the controller, and waits for its go-ahead. A broken stream is a no.
pub fn barrier(mut steps: Streaming<GroupStep>, progress: Emitter<GroupProgress>) -> Barrier {
    let runtime = Handle::current();
    Box::new(move |give_up| {
        let go_ahead = async {
            tokio::select! { step = steps.message() => matches!(step, Ok(Some(_))), () = give_up => false }
        };
        progress.emit(GroupProgress::default()) && runtime.block_on(go_ahead)
    })
}

/// An image that this node has a permit to pull from another.
pub fn remote(permit: proto::Permit, tls: &Arc<Tls>) -> Result<Remote> {
    let record = Record::from_peer(&permit.record).map_err(node::Error::from)?;
    let source = NodeClient::connect(&permit.address, None, tls);
    let open = move |offset| -> Chunks {
        let chunks =
            stream::once(async move { source.pull(permit.token, offset).await }).try_flatten();
        chunks.map_err(|error| error.to_string()).boxed()
    };
    Ok(Remote { record, data: permit.data, open: Box::new(open) })
}

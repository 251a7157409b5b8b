//! Joins the volume layer's blocking work to the peer API's streams.

use std::sync::Arc;
use std::time::Instant;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use tracing::Instrument;

use super::peer::ask;
use super::proto::{self, GroupProgress, GroupStep};
use super::service::answered;
use super::{Error, Peer, Result, Tls, network};
use crate::pool::Record;
use crate::volume::{Barrier, Chunk, Chunks, Remote};

pub type Outgoing<T> = BoxStream<'static, Result<T, Status>>;

/// Sends from a blocking thread, and waits while the receiver is behind. Gives false once that has gone.
pub struct Emitter<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Emitter<T> {
    pub fn emit(&self, message: T) -> bool {
        self.0.blocking_send(Ok(message)).is_ok()
    }
}

/// The messages that `work` emits, and then its last one or its error.
pub fn outgoing<T: Send + 'static, F>(work: impl FnOnce(Emitter<T>) -> F) -> Outgoing<T>
where
    F: Future<Output = Result<Option<T>>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(2);
    let work = work(Emitter(sender.clone()));
    let finish = async move {
        let outcome = work.await.inspect_err(|error| tracing::warn!(%error, "stream failed"));
        if let Some(last) = outcome.map_err(answered).transpose() {
            _ = sender.send(last).await;
        }
    };
    tokio::spawn(finish.in_current_span());
    ReceiverStream::new(receiver).boxed()
}

/// Reports each phase to the controller, and waits for its word. A broken stream is a no.
pub fn barrier(mut steps: Streaming<GroupStep>, progress: Emitter<GroupProgress>) -> Barrier {
    let runtime = Handle::current();
    Box::new(move |_, until: Instant| {
        let word = async { tokio::time::timeout_at(until.into(), steps.message()).await };
        progress.emit(GroupProgress::default()) && matches!(runtime.block_on(word), Ok(Ok(Some(_))))
    })
}

/// An image that this node has leave to pull from another.
pub fn remote(permit: proto::Permit, tls: &Arc<Tls>) -> Result<Remote> {
    let record = Record::from_peer(&permit.record).map_err(crate::volume::Error::from)?;
    let peer = Peer::new(permit.address.clone(), None, network::channel(&permit.address, tls));
    let (runtime, token) = (Handle::current(), permit.token);
    let open = move |offset| -> Chunks {
        let opened = runtime.block_on(ask!(peer, pull, proto::PullRequest { token, offset }));
        let mut chunks = match opened {
            Ok(chunks) => chunks.map(move |chunk| chunk.map_err(|status| peer.error_of(&status))).boxed_local(),
            Err(error) => stream::iter([Err(error)]).boxed_local(),
        };
        let unpack = |proto::Chunk { offset, data, zeros, checksum }| Chunk { offset, data, zeros, checksum };
        let next = move || Some(runtime.block_on(chunks.next())?.map(unpack).map_err(|error: Error| error.to_string()));
        Box::new(std::iter::from_fn(next))
    };
    Ok(Remote { record, data: permit.data, open: Box::new(open) })
}

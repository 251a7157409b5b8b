//! Takes the permit from a stream that has stalled, so that a hung pool at its other end holds up
//! no other stream.
//!
//! The stream itself is left running. It may only be slow, and it ends if its other end dies or is
//! told to stop.

use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, watch};

const STALLED_AFTER: Duration = Duration::from_secs(30);

/// Holds a permit until it is dropped, or has not been renewed for a while.
pub(super) struct RenewedPermit(watch::Sender<()>);

impl RenewedPermit {
    pub fn new(permit: OwnedSemaphorePermit) -> Self {
        let (sender, mut renewals) = watch::channel(());
        tokio::spawn(async move {
            while let Ok(Ok(())) = tokio::time::timeout(STALLED_AFTER, renewals.changed()).await {}
            drop(permit);
        });
        Self(sender)
    }

    pub fn renew(&self) {
        self.0.send_replace(());
    }
}

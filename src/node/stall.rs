//! Takes the permit from a stream that has stalled, so that a hung pool at its other end holds up
//! no other stream.
//!
//! The stream itself is left running. It may only be slow, and it ends if its other end dies or it
//! is called off. It still has a thread, so each pool sets only so many streams aside.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::slot::{Slot, permit_of};

const STALLED_AFTER: Duration = Duration::from_secs(30);

/// Holds a permit until it is dropped, except while it goes without being renewed.
pub(super) struct RenewedPermit(watch::Sender<()>);

impl RenewedPermit {
    /// For a stream that works on the pool in `slot`.
    pub fn new(permit: OwnedSemaphorePermit, slot: &Slot) -> Self {
        let (sender, renewals) = watch::channel(());
        let set_aside = Arc::clone(&slot.stalled_streams);
        tokio::spawn(async move {
            let mut ending = renewals.clone();
            tokio::select! {
                () = async { while ending.changed().await.is_ok() {} } => {}
                () = hold(permit, renewals, set_aside) => {}
            }
        });
        Self(sender)
    }

    pub fn renew(&self) {
        self.0.send_replace(());
    }
}

async fn hold(
    mut permit: OwnedSemaphorePermit,
    mut renewals: watch::Receiver<()>,
    set_aside: Arc<Semaphore>,
) {
    let permits = Arc::clone(permit.semaphore());
    loop {
        let stall = async {
            tokio::time::sleep(STALLED_AFTER).await;
            permit_of(&set_aside).await
        };
        let _set_aside = tokio::select! {
            renewed = renewals.changed() => if renewed.is_ok() { continue } else { return },
            place = stall => place,
        };
        drop(permit);
        _ = renewals.changed().await;
        // The stream goes on meanwhile, but no later one starts ahead of it.
        permit = permit_of(&permits).await;
    }
}

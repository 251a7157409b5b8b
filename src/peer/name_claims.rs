//! Where names were sent, as a node remembers it for controllers that have no Kubernetes to write
//! in.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::pool::{Key, PoolId};

/// Far longer than a creation is retried. After that the volume, if it was made, speaks for itself.
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// As long as a call can be on its way.
const FENCED_FOR: Duration = Duration::from_secs(120);

/// A node's answer about a name.
#[derive(Clone, Copy, Debug)]
pub struct NameClaim {
    /// The pool that the name was sent to, if any.
    pub pool: Option<PoolId>,
    /// The volume exists in that pool, on this node.
    pub is_held: bool,
}

#[derive(Default)]
pub struct NameClaims {
    decided: Mutex<HashMap<Key, (PoolId, Instant)>>,
    fenced: Mutex<HashMap<Key, Instant>>,
}

impl NameClaims {
    /// The first proposal for a name stands.
    pub fn claim(&self, key: Key, proposal: Option<PoolId>) -> Option<PoolId> {
        let mut decided = self.decided.lock();
        if decided.len() == decided.capacity() {
            decided.retain(|_, (_, when)| when.elapsed() < KEPT_FOR);
        }
        let standing =
            decided.get(&key).filter(|(_, when)| when.elapsed() < KEPT_FOR).map(|(pool, _)| *pool);
        decided.extend(
            proposal.filter(|_| standing.is_none()).map(|pool| (key, (pool, Instant::now()))),
        );
        standing.or(proposal)
    }

    /// Notes that the name is going elsewhere, so that a creation which arrives late makes no
    /// second copy.
    pub fn fence(&self, key: Key) {
        let mut fenced = self.fenced.lock();
        fenced.retain(|_, when| when.elapsed() < FENCED_FOR);
        fenced.insert(key, Instant::now());
    }

    pub fn is_fenced(&self, key: Key) -> bool {
        self.fenced.lock().get(&key).is_some_and(|when| when.elapsed() < FENCED_FOR)
    }

    pub fn withdraw(&self, key: Key, pool: PoolId) {
        let mut decided = self.decided.lock();
        if decided.get(&key).is_some_and(|(standing, _)| *standing == pool) {
            decided.remove(&key);
        }
    }
}

//! The controller's leave for another node to read one snapshot. A node's certificate alone reads nothing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::pool::ImageId;

/// Long enough to wait for a turn. A transfer that has begun may take as long as it needs.
const VALID_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Permits(Mutex<HashMap<String, (ImageId, Instant)>>);

impl Permits {
    /// Gives a token that cannot be guessed.
    pub fn issue(&self, id: ImageId) -> String {
        let (mut open, token) = (self.0.lock(), Uuid::new_v4().simple().to_string());
        open.retain(|_, (_, issued)| issued.elapsed() < VALID_FOR);
        open.insert(token.clone(), (id, Instant::now()));
        token
    }

    /// The snapshot that a token is for. Each works once.
    pub fn redeem(&self, token: &str) -> Option<ImageId> {
        self.0.lock().remove(token).filter(|(_, issued)| issued.elapsed() < VALID_FOR).map(|(id, _)| id)
    }
}

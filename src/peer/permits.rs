//! The controller's leave for another node to read one image. A node's certificate alone reads
//! nothing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::node::Reading;

/// Long enough to wait behind most other transfers. A transfer that has begun may take as long as
/// it needs.
const VALID_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Permits(Mutex<HashMap<String, (Reading, Instant)>>);

impl Permits {
    /// Returns a token that cannot be guessed.
    pub fn issue(&self, reading: Reading) -> String {
        let mut open = self.0.lock();
        let token = Uuid::new_v4().simple().to_string();
        open.retain(|_, (_, issued)| issued.elapsed() < VALID_FOR);
        open.insert(token.clone(), (reading, Instant::now()));
        token
    }

    /// What a token is for. Each works once.
    pub fn redeem(&self, token: &str) -> Option<Reading> {
        self.0
            .lock()
            .remove(token)
            .filter(|(_, issued)| issued.elapsed() < VALID_FOR)
            .map(|(reading, _)| reading)
    }
}

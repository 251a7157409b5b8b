//! The loops that run by themselves, for as long as the process lives.

mod health;
mod heartbeat;
mod mobility;
mod notes;

pub use health::{HealthSettings, report_health};
pub use heartbeat::{admit, follow_plugins};
pub use mobility::Mobility;
pub use notes::{follow_retirements, sweep_notes};

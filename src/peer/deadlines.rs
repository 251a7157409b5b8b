//! How long a caller waits for each kind of peer call.
//!
//! A call that overruns is not undone. The node may still finish it, so the error is UNAVAILABLE,
//! and a repeated call finds out what happened.

use std::time::Duration;

/// For a node that is already silent, or whose answer is optional.
pub const BRIEF: Duration = Duration::from_millis(250);

/// For a question that is put to many nodes at once. It is longer than a node waits for the status
/// of a hung pool, so that its report of that pool gets through.
pub const STATUS: Duration = Duration::from_secs(3);

/// For one page of one pool's images.
pub const LISTING: Duration = Duration::from_secs(5);

/// For reading one record. It is longer than the node's own limit, whose error names the pool.
pub const READ: Duration = Duration::from_secs(15);

/// For an operator's question about everything on a node.
pub const SURVEY: Duration = Duration::from_secs(60);

/// For a change that copies no data.
pub const CHANGE: Duration = Duration::from_secs(120);

/// For a node to clear away its part of a group snapshot that was called off.
pub const CALL_OFF: Duration = Duration::from_secs(5);

/// For a call that lasts as long as there is data to copy, map or check. Its caller must be able to stop
/// waiting, and pings tell it if the node dies.
pub const UNLIMITED: Duration = Duration::MAX;

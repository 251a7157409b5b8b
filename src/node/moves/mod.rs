//! The two ends of a move. `pool::MoveState` has the rules that keep an image to one copy.

pub(super) mod source;
pub(super) mod target;

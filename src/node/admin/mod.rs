//! What an operator's commands ask of a node.

pub(super) mod import;
pub(super) mod mend;
pub(super) mod outgrown;
pub(super) mod repair;
pub(super) mod self_test;
pub(super) mod strays;
pub(super) mod survey;

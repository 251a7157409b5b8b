//! What a volume is asked to be: requests, class parameters, I/O limits and mount options.

pub(super) mod limits;
pub(super) mod options;
pub(super) mod parameters;
pub(super) mod request;

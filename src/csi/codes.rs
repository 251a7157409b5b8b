//! The calls whose sidecar would misread an error's usual code.
//!
//! The resizer and the snapshotter take RESOURCE_EXHAUSTED to mean that the work may still be going
//! on. They repeat that very request until it succeeds, so nobody could take it back. Bowline's
//! refusals for lack of room leave nothing behind, and so get a final code here. The provisioner
//! needs that code to try another node, and the attacher detaches after any error, so their calls
//! keep it.

use tonic::{Code, Status};

use crate::controller::Error;
use crate::node;

/// ControllerExpandVolume. OUT_OF_RANGE marks the size as infeasible, and the claim can then ask
/// for less.
pub fn of_expansion(error: Error) -> Status {
    // A node's refusal arrives as a code and a message, and others have this one's code.
    let is_sealed = error.to_string() == node::Error::Sealed.to_string();
    recode(error, |code| match code {
        Code::ResourceExhausted => Code::OutOfRange,
        // To the resizer this means "not while a pod uses it", but a read-only copy can never grow.
        Code::FailedPrecondition if is_sealed => Code::OutOfRange,
        code => code,
    })
}

/// ControllerModifyVolume.
pub fn of_modification(error: Error) -> Status {
    recode(error, |code| match code {
        // Only this code marks the class as infeasible, which lets the claim go back to its old
        // one.
        Code::FailedPrecondition => Code::InvalidArgument,
        // The class is not at fault if the record cannot be written.
        Code::ResourceExhausted => Code::FailedPrecondition,
        code => code,
    })
}

/// CreateSnapshot and CreateVolumeGroupSnapshot. Until the error is final, the snapshot cannot be
/// deleted.
pub fn of_snapshot(error: Error) -> Status {
    recode(error, |code| match code {
        Code::ResourceExhausted => Code::FailedPrecondition,
        code => code,
    })
}

fn recode(error: Error, rule: impl FnOnce(Code) -> Code) -> Status {
    let usual = Status::from(error);
    Status::new(rule(usual.code()), usual.message())
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("the Kubernetes API failed: {0}")]
pub struct Error(pub(super) String);

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self(if let kube::Error::Api(status) = error { status.message } else { error.to_string() })
    }
}

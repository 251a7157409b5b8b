//! The CSI socket, and the server on it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Mode;
use tokio::net::{UnixListener, UnixSocket};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use super::groups::GroupService;
use super::identity::IdentityService;
use super::metadata::MetadataService;
use super::proto::controller_server::ControllerServer;
use super::proto::group_controller_server::GroupControllerServer;
use super::proto::identity_server::IdentityServer;
use super::proto::node_server::NodeServer;
use super::proto::snapshot_metadata_server::SnapshotMetadataServer;
use super::{ControllerService, NodeService};
use crate::controller::admin::proto::admin_server::AdminServer;
use crate::controller::admin::proto::node_admin_server::NodeAdminServer;
use crate::controller::admin::{AdminService, NodeAdminService};
use crate::os::if_exists;
use crate::peer::{Calls, LogLayer, Tls};

/// A larger request is refused by its length prefix, unread. This holds the topology of 5,000
/// nodes.
const LARGEST_REQUEST: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("another server is listening on {0:?}; stop it or choose another --endpoint")]
    Live(PathBuf),
    #[error("{0:?} exists and is not a socket; remove it or choose another --endpoint")]
    NotASocket(PathBuf),
    #[error("cannot listen on {0:?}: {1}")]
    Io(PathBuf, io::Error),
}

/// A listening socket that only its owner can use. Its file is removed when it is dropped.
pub struct Socket {
    listener: UnixListener,
    file: SocketFile,
}

struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // By now a successor may be listening here.
        _ = with_folder_locked(&self.0, || {
            if is_live(&self.0)? { Ok(()) } else { fs::remove_file(&self.0) }
        });
    }
}

impl Socket {
    /// Replaces a socket that nobody listens on, and nothing else.
    pub fn bind(path: &Path) -> Result<Self, SocketError> {
        let bind = || {
            match if_exists(path.symlink_metadata())? {
                Some(found) if !found.file_type().is_socket() => {
                    return Ok(Err(SocketError::NotASocket(path.into())));
                }
                Some(_) if is_live(path)? => return Ok(Err(SocketError::Live(path.into()))),
                Some(_) => fs::remove_file(path)?,
                None => {}
            }
            // The file takes its mode from the socket, so it is never open to others.
            let socket = UnixSocket::new_stream()?;
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            socket.bind(path)?;
            Ok(Ok(Self { listener: socket.listen(1024)?, file: SocketFile(path.into()) }))
        };
        let folder_made = DirBuilder::new().recursive(true).mode(0o700).create(folder_of(path));
        folder_made
            .and_then(|()| with_folder_locked(path, bind))
            .map_err(|error| SocketError::Io(path.into(), error))?
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Keeps two servers that start together from replacing each other's socket. The folder may also be
/// a pool, which stays locked; then there is no other server to wait for.
fn with_folder_locked<T>(socket: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder_of(socket))?;
    crate::os::patiently(|| io::Result::Ok(folder.try_lock().ok()))?;
    work()
}

fn is_live(path: &Path) -> io::Result<bool> {
    match std::os::unix::net::UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(false),
        connected => connected.map(|_| true),
    }
}

/// The services beside Identity that this process offers.
pub struct Services {
    pub controller: Option<ControllerService>,
    pub node: Option<NodeService>,
    pub tls: Option<Arc<Tls>>,
}

impl Services {
    /// Serves until `stop`, and then finishes the calls under way.
    pub async fn serve(
        self,
        socket: Socket,
        stop: &CancellationToken,
    ) -> Result<(), tonic::transport::Error> {
        let Socket { listener, file: _file } = socket;
        let controller = self.controller.as_ref().map(|service| &service.controller);
        let groups = controller
            .cloned()
            .map(|controller| GroupControllerServer::new(GroupService { controller }));
        let metadata = controller
            .cloned()
            .map(|controller| SnapshotMetadataServer::new(MetadataService { controller }));
        let admin = controller
            .cloned()
            .map(|controller| AdminServer::new(AdminService { controller, tls: self.tls }));
        let node_admin = self
            .node
            .as_ref()
            .map(|own| NodeAdminServer::new(NodeAdminService { node: Arc::clone(&own.node) }));
        let controller = self.controller.map(ControllerServer::new);
        let calls = Calls::default();
        let server = tonic::transport::Server::builder()
            .layer(calls.clone())
            .layer(LogLayer)
            .add_service(
                IdentityServer::new(IdentityService).max_decoding_message_size(LARGEST_REQUEST),
            )
            .add_optional_service(
                controller.map(|service| service.max_decoding_message_size(LARGEST_REQUEST)),
            )
            .add_optional_service(
                self.node
                    .map(|node| NodeServer::new(node).max_decoding_message_size(LARGEST_REQUEST)),
            )
            .add_optional_service(
                groups.map(|service| service.max_decoding_message_size(LARGEST_REQUEST)),
            )
            .add_optional_service(
                metadata.map(|service| service.max_decoding_message_size(LARGEST_REQUEST)),
            )
            .add_optional_service(
                admin.map(|service| service.max_decoding_message_size(LARGEST_REQUEST)),
            )
            .add_optional_service(
                node_admin.map(|service| service.max_decoding_message_size(LARGEST_REQUEST)),
            )
            .serve_with_incoming_shutdown(UnixListenerStream::new(listener), stop.cancelled());
        calls.drive(server, stop).await
    }
}

//! The CSI services: protobuf to domain types and back, and nothing else.

mod codes;
mod controller;
mod groups;
mod identity;
mod metadata;
mod node;
mod parse;
mod render;
mod server;

pub use controller::ControllerService;
pub use node::NodeService;
pub use server::{Services, Socket, SocketError};

pub mod proto {
    tonic::include_proto!("csi.v1");
}

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

fn reply<T>(message: T) -> Reply<T> {
    Ok(tonic::Response::new(message))
}

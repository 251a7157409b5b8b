//! Commands that ask something of a running server or controller.

use clap::Args;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use super::{EndpointFlag, Outcome};
use crate::cluster::admin::proto::admin_client::AdminClient;
use crate::cluster::admin::proto::{ForceDetachRequest, RetireRequest};
use crate::csi::proto::ProbeRequest;
use crate::csi::proto::identity_client::IdentityClient;

impl EndpointFlag {
    fn channel(&self) -> Outcome<Channel> {
        Ok(Endpoint::try_from(format!("unix://{}", self.socket_path()?.display()))?.connect_lazy())
    }

    pub(super) fn admin(&self) -> Outcome<AdminClient<Channel>> {
        self.channel().map(AdminClient::new)
    }

    pub(super) fn answer<T>(&self, outcome: Result<Response<T>, Status>) -> Outcome<T> {
        match outcome {
            Ok(answer) => Ok(answer.into_inner()),
            Err(status) if std::error::Error::source(&status).is_some() => {
                Err(format!("no answer on {:?}: {}", self.socket_path()?, status.message()).into())
            }
            Err(status) if status.code() == Code::Unimplemented => {
                Err("this is a node plugin; run it in the controller's pod".into())
            }
            Err(status) => Err(status.message().into()),
        }
    }
}

pub async fn probe(endpoint: &EndpointFlag) -> Outcome {
    endpoint.answer(IdentityClient::new(endpoint.channel()?).probe(ProbeRequest {}).await).map(drop)
}

#[derive(Args)]
pub struct ForceDetachFlags {
    /// The volume's id, or its PV's name
    volume: String,

    /// The node to take it from [default: those that never confirmed a detach or, with none, all that hold it]
    #[arg(long)]
    node: Option<String>,

    /// Do it. Without this, only say what would be done
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn force_detach(ForceDetachFlags { volume, node, yes, endpoint }: ForceDetachFlags) -> Outcome {
    let request = ForceDetachRequest { volume, node: node.clone(), is_confirmed: yes };
    let reply = endpoint.answer(endpoint.admin()?.force_detach(request).await)?;
    let (id, nodes) = (reply.id, reply.nodes.join(", "));
    match (node, reply.nodes.is_empty(), yes) {
        (Some(node), true, _) => println!("node {node:?} does not hold {id}"),
        (None, true, _) => println!("no node holds {id}"),
        (_, false, true) => println!("detached {id} from {nodes}"),
        (_, false, false) => {
            return Err(format!(
                "this would take {id} from {nodes}, and let another node write to it. A node that answers shuts the \
                 volume down under its pods. One that does not must be off, or the volume may be corrupted. \
                 Add --yes to go ahead"
            )
            .into());
        }
    }
    Ok(())
}

#[derive(Args)]
pub struct RetireFlags {
    /// The pool's id: the middle part of the ids of the volumes that were made in it
    pool: String,

    /// Do it. Without this, only say what would be done
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn retire(RetireFlags { pool, yes, endpoint }: RetireFlags) -> Outcome {
    let reply =
        endpoint.answer(endpoint.admin()?.retire(RetireRequest { pool: pool.clone(), is_confirmed: yes }).await)?;
    let (pool, loss) = (pool.trim(), "it is out of reach, and whatever it still holds would count as deleted");
    if !yes {
        let state = if reply.is_reachable { "it is empty" } else { loss };
        return Err(format!("this would stop all use of pool {pool}; {state}. Add --yes to go ahead").into());
    }
    println!("retired pool {pool}");
    Ok(())
}

//! Commands that ask something of a running server or controller.

use clap::Args;
use serde::de::DeserializeOwned;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

use super::output::{inert, print};
use super::{EndpointFlag, Outcome};
use crate::block::Filesystem;
use crate::block::repair::Verdict;
use crate::controller::admin::Repaired;
use crate::controller::admin::proto::admin_client::AdminClient;
use crate::controller::admin::proto::{
    ForceDetachRequest, OrphanRequest, RepairRequest, Report, RetireRequest,
};
use crate::csi::proto::ProbeRequest;
use crate::csi::proto::identity_client::IdentityClient;
use crate::node::{Description, Repair};
use crate::peer::for_bulk;

impl EndpointFlag {
    pub(super) fn channel(&self) -> Outcome<Channel> {
        Ok(for_bulk(Endpoint::try_from(format!("unix://{}", self.socket_path()?.display()))?)
            .connect_lazy())
    }

    pub(super) fn admin(&self) -> Outcome<AdminClient<Channel>> {
        Ok(AdminClient::new(self.channel()?).max_decoding_message_size(usize::MAX))
    }

    pub(super) fn report<T: DeserializeOwned>(
        &self,
        outcome: Result<Response<Report>, Status>,
    ) -> Outcome<T> {
        Ok(serde_json::from_slice(&self.answer(outcome)?.json)?)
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
    /// The volume's id, its PV's name, or its claim as NAMESPACE/NAME
    volume: String,

    /// The node to take it from [default: those that never confirmed a detach or, with none, all
    /// that hold it]
    #[arg(long)]
    node: Option<String>,

    /// Do it. Without this, only say what would be done
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn force_detach(
    ForceDetachFlags { volume, node, yes, endpoint }: ForceDetachFlags,
) -> Outcome {
    let request = ForceDetachRequest { volume, node: node.clone(), is_confirmed: yes };
    let reply = endpoint.answer(endpoint.admin()?.force_detach(request).await)?;
    let id = reply.id;
    let nodes = reply.nodes.join(", ");
    match (node, reply.nodes.is_empty(), yes) {
        (Some(node), true, _) => println!("node {node:?} does not hold {id}"),
        (None, true, _) => println!("no node holds {id}"),
        (_, false, true) => println!("detached {id} from {nodes}"),
        (_, false, false) => {
            return Err(format!(
                "this would take {id} from {nodes}, and let another node write to it. A node that \
                 answers shuts the volume down under its pods. One that does not must be off, or \
                 the volume may be corrupted. Add --yes to go ahead"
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
    let reply = endpoint.answer(
        endpoint.admin()?.retire(RetireRequest { pool: pool.clone(), is_confirmed: yes }).await,
    )?;
    let pool = pool.trim();
    let loss = "it is out of reach, and whatever it still holds would count as deleted";
    if !yes {
        let state = if reply.is_reachable { "it is empty" } else { loss };
        return Err(format!(
            "this would stop all use of pool {pool}; {state}. Add --yes to go ahead"
        )
        .into());
    }
    println!("retired pool {pool}");
    Ok(())
}

#[derive(Args)]
pub struct OrphanFlags {
    /// What `bowline check` named, a deleted volume that is still kept, or a copy that `bowline
    /// repair` kept
    orphan: String,

    /// For a loop device, its node
    #[arg(long)]
    node: Option<String>,

    /// Do it. Without this, only say what would be done
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn remove_orphan(OrphanFlags { orphan, node, yes, endpoint }: OrphanFlags) -> Outcome {
    let request = OrphanRequest { given: orphan, node, is_confirmed: yes };
    let subject = endpoint.answer(endpoint.admin()?.remove_orphan(request).await)?.subject;
    if yes {
        print(&format!("removed {subject}"))
    } else {
        Err(format!("this would remove {subject}. Add --yes to go ahead").into())
    }
}

#[derive(Args)]
pub struct RepairFlags {
    /// The volume's id, its PV's name, or its claim as NAMESPACE/NAME
    volume: String,

    /// For an encrypted volume, read its passphrase from standard input
    #[arg(long)]
    passphrase_stdin: bool,

    /// Use the copy that a move left when its other end was lost, though it may lack the latest
    /// writes
    #[arg(long)]
    yes: bool,

    /// If its record is lost with its spare: it is a raw block volume
    #[arg(long)]
    block: bool,

    /// If its record is lost with its spare: it holds xfs, ext4 or btrfs
    #[arg(long, conflicts_with = "block")]
    filesystem: Option<Filesystem>,

    /// If its record is lost with its spare: a parameter of its class; may be repeated
    #[arg(long = "parameter", short, value_name = "KEY=VALUE", value_parser = super::import::parameter)]
    parameters: Vec<(String, String)>,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn repair(flags: RepairFlags) -> Outcome {
    let RepairFlags { volume, passphrase_stdin, yes, block, filesystem, parameters, endpoint } =
        flags;
    let description =
        Description { filesystem, is_raw: block, parameters: parameters.into_iter().collect() };
    let passphrase =
        passphrase_stdin.then(|| std::io::read_to_string(std::io::stdin())).transpose()?;
    let request = RepairRequest {
        given: volume,
        is_confirmed: yes,
        description: serde_json::to_vec(&description)?.into(),
        secrets: passphrase.map(|text| ("passphrase".into(), text)).into_iter().collect(),
    };
    let Repair { copy, verdict, transcript } =
        match endpoint.report(endpoint.admin()?.repair(request).await)? {
            Repaired::Record(account) => return print(&account),
            Repaired::Filesystem(repair) => repair,
        };
    transcript.lines().try_for_each(|line| print(&inert(&line.replace('\t', "    "))))?;
    print(&format!(
        "\nThe volume as it was before is kept as {copy}; `bowline remove-orphan` deletes that."
    ))?;
    match verdict {
        Verdict::Clean => print("Nothing was wrong with the filesystem."),
        Verdict::Repaired => {
            print("The filesystem is repaired. Files that lost their names are in lost+found.")
        }
        Verdict::StillDamaged => {
            Err("the filesystem is still damaged; restore a snapshot, or export the copy".into())
        }
    }
}

//! `bowline certs`

use std::path::PathBuf;

use clap::Args;

use super::Outcome;
use crate::kubernetes::Kubernetes;
use crate::peer::certificates;

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct CertsFlags {
    /// Write DIR/controller and DIR/node, each with ca.crt, tls.crt and tls.key
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,

    /// Make these two Kubernetes Secrets instead, unless both are there
    #[arg(long, num_args = 2, value_names = ["CONTROLLER", "NODE"])]
    secrets: Vec<String>,
}

pub async fn run(flags: CertsFlags) -> Outcome {
    let bundles = certificates::issue()?;
    if let [controller, node] = &flags.secrets[..] {
        let made = Kubernetes::connect().await?.ensure_secrets([controller, node], bundles).await?;
        println!("{} the Secrets {controller} and {node}", if made { "made" } else { "kept" });
        return Ok(());
    }
    let folders =
        ["controller", "node"].map(|role| flags.folder.clone().unwrap_or_default().join(role));
    if let Some(taken) = folders
        .iter()
        .find(|folder| folder.read_dir().is_ok_and(|mut files| files.next().is_some()))
    {
        return Err(format!(
            "{taken:?} is not empty; new certificates do not work with old ones, so use a \
                new folder"
        )
        .into());
    }
    for (bundle, folder) in bundles.iter().zip(&folders) {
        certificates::write(bundle, folder)?;
        println!("wrote {}", folder.display());
    }
    Ok(())
}

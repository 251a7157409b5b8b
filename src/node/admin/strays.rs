//! Loop devices on this node's images that no attachment accounts for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::block::LoopNumber;
use crate::node::devices::{in_kernel, is_anothers};
use crate::node::executor::Place;
use crate::node::{Error, Node, Result};
use crate::pool::{self, ImageId, Pool};

#[derive(Serialize, Deserialize)]
pub struct Stray {
    pub device: String,
    pub image: ImageId,
}

impl Node {
    /// Searches the whole kernel, as otherwise only the start does. With `release`, it lets go of
    /// that one.
    pub async fn strays(self: &Arc<Self>, release: Option<String>) -> Result<Vec<Stray>> {
        let mut strays = Vec::new();
        for (number, id) in self.run(|node| in_kernel(node.devices.owner)).await? {
            let is_expected = self.attached.lock().contains(&id) && self.devices.knows(id, number);
            if is_expected || release.as_ref().is_some_and(|device| *device != number.to_string()) {
                continue;
            }
            let releases = release.is_some();
            match self
                .with_image_lock(Place::HomeOf(id), id, move |node, pool| {
                    node.judge_device(pool, id, number, releases)
                })
                .await
            {
                Ok(true) => strays.push(Stray { device: number.to_string(), image: id }),
                // It is another driver's, or it cannot be judged at present.
                Ok(false) | Err(Error::PoolAbsent { .. }) => {}
                Err(Error::Busy(_) | Error::Pool(pool::Error::DamagedRecord { .. }))
                    if !releases => {}
                Err(error) => return Err(error),
            }
        }
        release
            .filter(|_| strays.is_empty())
            .map_or(Ok(strays), |device| Err(Error::NotStray(device)))
    }

    /// Returns whether the device is stray.
    fn judge_device(
        &self,
        pool: &Pool,
        id: ImageId,
        number: LoopNumber,
        releases: bool,
    ) -> Result<bool> {
        let holders = pool.copy_record(id)?.map(|record| record.holders).unwrap_or_default();
        let is_attached =
            holders.iter().any(|holder| holder.node == self.id()) && self.devices.knows(id, number);
        let is_still_there =
            number.backing_name().and_then(|name| ImageId::of_file(&name)) == Some(id);
        if is_attached || !is_still_there || is_anothers(number, pool.image_metadata(id)?.as_ref())
        {
            return Ok(false);
        }
        if releases {
            // A bound device node does not hold its device, and would come to mean the next
            // volume's.
            let mounts = self.devices.mounts(id)?;
            if let Some((path, _)) =
                mounts.into_iter().find(|(_, source)| source.device() == Some(number))
            {
                return Err(Error::StillMounted(path));
            }
            self.devices.release(id, number)?;
        }
        Ok(true)
    }
}

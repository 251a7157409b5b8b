//! Snapshots, groups and changed blocks, as the snapshotter and backup tools ask for them.

use std::ops::Range;

use bowline_csi::csi::proto::group_controller_client::GroupControllerClient;
use bowline_csi::csi::proto::snapshot_metadata_client::SnapshotMetadataClient;
use bowline_csi::csi::proto::volume_content_source::{SnapshotSource, Type, VolumeSource};
use bowline_csi::csi::proto::*;
use futures::TryStreamExt;

use super::client::{Outcome, map};
use super::{Claim, Csi, Volume};
use crate::call;

impl Claim {
    /// A copy of the snapshot or volume with this id.
    pub fn from(mut self, id: &str) -> Self {
        let source = match id.starts_with("snap") {
            true => Type::Snapshot(SnapshotSource { snapshot_id: id.into() }),
            false => Type::Volume(VolumeSource { volume_id: id.into() }),
        };
        self.request.volume_content_source = Some(VolumeContentSource { r#type: Some(source) });
        self
    }
}

impl Volume {
    /// Returns the snapshot's id.
    pub fn snapshot(&self, name: &str) -> Outcome<String> {
        self.snapshot_with(name, &[])
    }

    pub fn snapshot_with(&self, name: &str, parameters: &[(&str, &str)]) -> Outcome<String> {
        let name = name.into();
        let source_volume_id = self.id.clone();
        let request = CreateSnapshotRequest {
            name,
            source_volume_id,
            parameters: map(parameters),
            ..Default::default()
        };
        let taken = call!(self.controller, controller.create_snapshot(request))?.snapshot.unwrap();
        assert!(
            taken.ready_to_use
                && taken.source_volume_id == self.id
                && taken.creation_time.is_some()
        );
        Ok(taken.snapshot_id)
    }

    /// Asks the kernel, by trying to freeze it.
    pub fn is_frozen(&self) -> bool {
        let froze =
            crate::cmd!("fsfreeze", "--freeze", self.staging).output().unwrap().status.success();
        if froze {
            crate::sh!("fsfreeze", "--unfreeze", self.staging);
        }
        !froze
    }
}

fn members(group: &VolumeGroupSnapshot) -> (String, Vec<String>) {
    (
        group.group_snapshot_id.clone(),
        group.snapshots.iter().map(|member| member.snapshot_id.clone()).collect(),
    )
}

/// The member of a group that was taken of `volume`.
pub fn member<'a>(group: &'a VolumeGroupSnapshot, volume: &Volume) -> &'a str {
    &group.snapshots.iter().find(|member| member.source_volume_id == volume.id).unwrap().snapshot_id
}

impl Csi {
    pub fn delete_snapshot(&self, id: &str) -> Outcome {
        call!(
            self,
            controller.delete_snapshot(DeleteSnapshotRequest {
                snapshot_id: id.into(),
                ..Default::default()
            })
        )
        .map(drop)
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        let entries = call!(self, controller.list_snapshots(ListSnapshotsRequest::default()))
            .unwrap()
            .entries;
        entries.into_iter().map(|entry| entry.snapshot.unwrap()).collect()
    }

    fn groups(&self) -> GroupControllerClient<tonic::transport::Channel> {
        GroupControllerClient::new(self.channel.clone())
    }

    pub fn snapshot_group(
        &self,
        name: &str,
        volumes: &[&Volume],
        parameters: &[(&str, &str)],
    ) -> Outcome<VolumeGroupSnapshot> {
        let name = name.into();
        let source_volume_ids = volumes.iter().map(|volume| volume.id.clone()).collect();
        let request = CreateVolumeGroupSnapshotRequest {
            name,
            source_volume_ids,
            parameters: map(parameters),
            ..Default::default()
        };
        Ok(self
            .finish(self.groups().create_volume_group_snapshot(self.request(request)))?
            .group_snapshot
            .unwrap())
    }

    pub fn get_group(&self, group: &VolumeGroupSnapshot) -> Outcome<VolumeGroupSnapshot> {
        let (group_snapshot_id, snapshot_ids) = members(group);
        let request =
            GetVolumeGroupSnapshotRequest { group_snapshot_id, snapshot_ids, ..Default::default() };
        Ok(self.finish(self.groups().get_volume_group_snapshot(request))?.group_snapshot.unwrap())
    }

    pub fn delete_group(&self, group: &VolumeGroupSnapshot) -> Outcome {
        let (group_snapshot_id, snapshot_ids) = members(group);
        let request = DeleteVolumeGroupSnapshotRequest {
            group_snapshot_id,
            snapshot_ids,
            ..Default::default()
        };
        self.finish(self.groups().delete_volume_group_snapshot(request)).map(drop)
    }

    /// The ranges of `target` that hold data or, with `base`, that changed. Asserts what the
    /// specification asks of them.
    pub fn ranges(
        &self,
        base: Option<&str>,
        target: &str,
        starting_offset: i64,
        max_results: i32,
    ) -> Outcome<Vec<Range<u64>>> {
        let mut client = SnapshotMetadataClient::new(self.channel.clone());
        let batches: Vec<_> = self.runtime.block_on(async {
            let id = target.into();
            let secrets = map(&[]);
            let Some(base_snapshot_id) = base.map(Into::into) else {
                let request = GetMetadataAllocatedRequest {
                    snapshot_id: id,
                    starting_offset,
                    max_results,
                    secrets,
                };
                let batches = client.get_metadata_allocated(request).await?.into_inner();
                return batches
                    .map_ok(|batch| (batch.volume_capacity_bytes, batch.block_metadata))
                    .try_collect()
                    .await;
            };
            let request = GetMetadataDeltaRequest {
                base_snapshot_id,
                target_snapshot_id: id,
                starting_offset,
                max_results,
                secrets,
            };
            let batches = client.get_metadata_delta(request).await?.into_inner();
            batches
                .map_ok(|batch| (batch.volume_capacity_bytes, batch.block_metadata))
                .try_collect()
                .await
        })?;

        let mut ranges = Vec::<Range<u64>>::new();
        let size = batches[0].0;
        for (_, blocks) in batches {
            assert!(max_results == 0 || blocks.len() <= max_results.try_into().unwrap());
            for BlockMetadata { byte_offset, size_bytes } in blocks {
                let end = byte_offset + size_bytes;
                assert!(size_bytes > 0 && end > starting_offset && end <= size);
                assert!(ranges.last().is_none_or(|last| last.end <= byte_offset.cast_unsigned()));
                ranges.push(byte_offset.cast_unsigned()..end.cast_unsigned());
            }
        }
        Ok(ranges)
    }
}

//! A volume as kubelet and the sidecars drive it.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

pub use bowline_csi::csi::proto::volume_capability::access_mode::Mode;
use bowline_csi::csi::proto::volume_capability::{
    AccessMode, AccessType, BlockVolume, MountVolume,
};
use bowline_csi::csi::proto::*;

use super::client::{Outcome, topology};
use super::{Csi, MIB, NODE, Sandbox, noise, write_synced};
use crate::call;

/// Every stage call brings it, as under a class that has a secret.
pub const PASSPHRASE: &str = "-correct \"horse\" $(battery) stäple";

/// How far a volume has got.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    Absent,
    Created,
    Attached,
    Staged,
    Published,
}

pub fn capability(kind: &str, mode: Mode, flags: &[&str]) -> VolumeCapability {
    let mount_flags = flags.iter().map(ToString::to_string).collect();
    let access = match kind {
        "raw" => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume {
            fs_type: kind.into(),
            mount_flags,
            ..Default::default()
        }),
    };
    VolumeCapability {
        access_type: Some(access),
        access_mode: Some(AccessMode { mode: mode.into() }),
    }
}

pub fn range(required: u64, limit: u64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: required.cast_signed(), limit_bytes: limit.cast_signed() })
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}

/// A request for a volume: by default 300 MiB, of no named filesystem.
#[derive(Clone)]
pub struct Claim {
    pub csi: Csi,
    pub request: CreateVolumeRequest,
    /// The nodes' sockets, where they are not the controller's.
    pub nodes: std::collections::HashMap<String, Csi>,
    kind: String,
    mode: Mode,
    flags: Vec<&'static str>,
    kubelet: PathBuf,
    /// The node to use the volume on, if its topology names none.
    user: String,
}

impl Claim {
    pub fn new(csi: &Csi, sandbox: &Sandbox, name: &str) -> Self {
        let request = CreateVolumeRequest {
            name: name.into(),
            capacity_range: range(300 * MIB, 0),
            ..Default::default()
        };
        let kind = String::new();
        let mode = Mode::SingleNodeMultiWriter;
        Self {
            csi: csi.clone(),
            request,
            nodes: Default::default(),
            kind,
            mode,
            flags: Vec::new(),
            kubelet: sandbox.path("kubelet"),
            user: NODE.into(),
        }
    }

    pub fn kind(self, kind: &str) -> Self {
        Self { kind: kind.into(), ..self }
    }

    /// The mount options of its class.
    pub fn mounted_with(self, flags: &[&'static str]) -> Self {
        Self { flags: flags.into(), ..self }
    }

    pub fn used_on(self, node: &str) -> Self {
        Self { user: node.into(), ..self }
    }

    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub fn size(self, size: u64) -> Self {
        self.range(size, 0)
    }

    pub fn range(mut self, required: u64, limit: u64) -> Self {
        self.request.capacity_range = range(required, limit);
        self
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.request.parameters.insert(key.into(), value.into());
        self
    }

    /// As the provisioner names the claim.
    pub fn of_claim(self, namespace: &str, name: &str) -> Self {
        self.with("csi.storage.k8s.io/pvc/namespace", namespace)
            .with("csi.storage.k8s.io/pvc/name", name)
    }

    pub fn follows(self) -> Self {
        self.with("mobility", "follow")
    }

    pub fn encrypted(self) -> Self {
        self.with("encrypted", "true")
    }

    pub fn thin(self) -> Self {
        self.with("provisioning", "thin")
    }

    pub fn on(mut self, node: &str) -> Self {
        let only = vec![topology(node)];
        self.user = node.into();
        self.request.accessibility_requirements =
            Some(TopologyRequirement { requisite: only.clone(), preferred: only });
        self
    }

    pub fn try_create(&self) -> Outcome<Volume> {
        let mut request = self.request.clone();
        request.volume_capabilities.push(capability(&self.kind, self.mode, &self.flags));
        let made = call!(self.csi, controller.create_volume(request))?.volume.unwrap();
        assert_eq!(made.content_source, self.request.volume_content_source);
        let node =
            made.accessible_topology[0].segments.get("bowline.csi/node").unwrap_or(&self.user);
        Ok(self.volume(made.volume_id, made.capacity_bytes.cast_unsigned(), node))
    }

    #[track_caller]
    pub fn create(&self) -> Volume {
        self.try_create().unwrap()
    }

    /// The volume of the PV that comes first in a list of manifests.
    pub fn of_manifests(&self, list: &serde_json::Value) -> Volume {
        let spec = &list["items"][0]["spec"];
        let id = spec["csi"]["volumeHandle"].as_str().unwrap();
        let size = spec["capacity"]["storage"].as_str().unwrap();
        let kind = spec["csi"]["fsType"].as_str().unwrap_or("raw");
        self.volume(id.into(), size.parse().unwrap(), &self.user).used_as(kind)
    }

    pub fn volume(&self, id: String, size: u64, node: &str) -> Volume {
        let folder = self.kubelet.join(node).join(&id);
        Volume {
            node_id: node.into(),
            node: self.nodes.get(node).unwrap_or(&self.csi).clone(),
            id,
            size,
            kind: self.kind.clone(),
            mode: self.mode,
            flags: self.flags.clone(),
            secrets: vec![("passphrase", PASSPHRASE)],
            staging: folder.join("staging"),
            target: folder.join("target"),
            controller: self.csi.clone(),
        }
    }

    /// Created, attached, staged and published.
    #[track_caller]
    pub fn up(&self) -> Volume {
        let volume = self.create();
        volume.up();
        volume
    }
}

/// Tests change the fields to vary the calls.
#[derive(Clone)]
pub struct Volume {
    pub id: String,
    pub size: u64,
    pub node_id: String,
    pub kind: String,
    pub mode: Mode,
    pub flags: Vec<&'static str>,
    pub secrets: Vec<(&'static str, &'static str)>,
    pub staging: PathBuf,
    pub target: PathBuf,
    pub controller: Csi,
    pub node: Csi,
}

impl Volume {
    fn capability(&self) -> Option<VolumeCapability> {
        Some(capability(&self.kind, self.mode, &self.flags))
    }

    /// The same volume, for a second pod.
    pub fn for_pod(&self, name: &str) -> Self {
        Self { target: self.target.with_file_name(name), ..self.clone() }
    }

    pub fn moved_to(&self, node: &str, csi: &Csi) -> Self {
        let folder = self.staging.ancestors().nth(3).unwrap().join(node).join(&self.id);
        Self {
            node_id: node.into(),
            node: csi.clone(),
            staging: folder.join("staging"),
            target: folder.join("target"),
            ..self.clone()
        }
    }

    pub fn used_as(&self, kind: &str) -> Self {
        Self { kind: kind.into(), ..self.clone() }
    }

    pub fn with_flags(&self, flags: &[&'static str]) -> Self {
        Self { flags: flags.into(), ..self.clone() }
    }

    pub fn with_secrets(&self, secrets: &[(&'static str, &'static str)]) -> Self {
        Self { secrets: secrets.into(), ..self.clone() }
    }

    pub fn modify(&self, parameters: &[(&str, &str)]) -> Outcome {
        let volume_id = self.id.clone();
        let mutable_parameters = super::client::map(parameters);
        let request =
            ControllerModifyVolumeRequest { volume_id, mutable_parameters, ..Default::default() };
        call!(self.controller, controller.controller_modify_volume(request)).map(drop)
    }

    pub fn attach(&self) -> Outcome<PathBuf> {
        self.attach_as(false)
    }

    pub fn attach_as(&self, readonly: bool) -> Outcome<PathBuf> {
        let volume_id = self.id.clone();
        let node_id = self.node_id.clone();
        let volume_capability = self.capability();
        let request = ControllerPublishVolumeRequest {
            volume_id,
            node_id,
            volume_capability,
            readonly,
            ..Default::default()
        };
        Ok(
            call!(self.controller, controller.controller_publish_volume(request))?.publish_context
                ["devicePath"]
                .clone()
                .into(),
        )
    }

    pub fn detach(&self) -> Outcome {
        let volume_id = self.id.clone();
        let node_id = self.node_id.clone();
        let request = ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() };
        call!(self.controller, controller.controller_unpublish_volume(request)).map(drop)
    }

    pub fn stage(&self) -> Outcome {
        fs::create_dir_all(&self.staging).unwrap();
        let request = NodeStageVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            volume_capability: self.capability(),
            secrets: super::client::map(&self.secrets),
            // A path from before a reboot, which the driver must not believe.
            publish_context: super::client::map(&[("devicePath", "/dev/loop0")]),
            ..Default::default()
        };
        call!(self.node, node.node_stage_volume(request)).map(drop)
    }

    pub fn unstage(&self) -> Outcome {
        let request = NodeUnstageVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
        };
        call!(self.node, node.node_unstage_volume(request)).map(drop)
    }

    pub fn publish(&self) -> Outcome {
        self.publish_as(false)
    }

    pub fn publish_as(&self, readonly: bool) -> Outcome {
        let request = NodePublishVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            target_path: text(&self.target),
            volume_capability: self.capability(),
            readonly,
            ..Default::default()
        };
        call!(self.node, node.node_publish_volume(request)).map(drop)
    }

    pub fn unpublish(&self) -> Outcome {
        let request = NodeUnpublishVolumeRequest {
            volume_id: self.id.clone(),
            target_path: text(&self.target),
        };
        call!(self.node, node.node_unpublish_volume(request)).map(drop)
    }

    pub fn delete(&self) -> Outcome {
        let request = DeleteVolumeRequest { volume_id: self.id.clone(), ..Default::default() };
        call!(self.controller, controller.delete_volume(request)).map(drop)
    }

    pub fn expand(&self, size: u64) -> Outcome<u64> {
        let request = ControllerExpandVolumeRequest {
            volume_id: self.id.clone(),
            capacity_range: range(size, 0),
            ..Default::default()
        };
        Ok(call!(self.controller, controller.controller_expand_volume(request))?
            .capacity_bytes
            .cast_unsigned())
    }

    pub fn expand_on_node(&self, size: u64) -> Outcome<u64> {
        let volume_id = self.id.clone();
        let volume_path = text(&self.target);
        let request = NodeExpandVolumeRequest {
            volume_id,
            volume_path,
            capacity_range: range(size, 0),
            ..Default::default()
        };
        Ok(call!(self.node, node.node_expand_volume(request))?.capacity_bytes.cast_unsigned())
    }

    pub fn stats(&self) -> Outcome<Vec<VolumeUsage>> {
        let request = NodeGetVolumeStatsRequest {
            volume_id: self.id.clone(),
            volume_path: text(&self.target),
            ..Default::default()
        };
        Ok(call!(self.node, node.node_get_volume_stats(request))?.usage)
    }

    /// The reason that the volume is unwell, as its node gives it, or nothing.
    pub fn condition(&self) -> String {
        let request =
            NodeGetVolumeHealthRequest { volume_id: self.id.clone(), ..Default::default() };
        let mut health =
            call!(self.node, node.node_get_volume_health(request)).unwrap().volume_health.unwrap();
        health.health_statuses.pop().map(|entry| entry.reason).unwrap_or_default()
    }

    /// The size, and the nodes that it is attached to.
    pub fn get(&self) -> Outcome<(u64, Vec<String>)> {
        let request = ControllerGetVolumeRequest { volume_id: self.id.clone() };
        let found = call!(self.controller, controller.controller_get_volume(request))?;
        Ok((
            found.volume.unwrap().capacity_bytes.cast_unsigned(),
            found.status.unwrap().published_node_ids,
        ))
    }

    #[track_caller]
    pub fn up(&self) -> PathBuf {
        let device = self.attach().unwrap();
        self.stage().unwrap();
        self.publish().unwrap();
        device
    }

    #[track_caller]
    pub fn down(&self) {
        self.unpublish().unwrap();
        self.unstage().unwrap();
        self.detach().unwrap();
    }

    #[track_caller]
    pub fn remove(&self) {
        self.down();
        self.delete().unwrap();
    }

    /// The device itself, or a file on the filesystem.
    pub fn data_path(&self) -> PathBuf {
        if self.kind == "raw" { self.target.clone() } else { self.target.join("data") }
    }

    /// Stores a MiB that depends on `seed`, durably.
    pub fn write(&self, seed: u64) -> std::io::Result<()> {
        write_synced(&self.data_path(), &noise(seed, MIB))
    }

    #[track_caller]
    pub fn assert_holds(&self, seed: u64) {
        let mut found = Vec::new();
        File::open(self.data_path()).unwrap().take(MIB).read_to_end(&mut found).unwrap();
        assert!(
            found == noise(seed, MIB),
            "the {} volume does not hold what was written",
            self.kind
        );
    }

    /// The size that a pod sees.
    pub fn visible_size(&self) -> u64 {
        if self.kind == "raw" {
            return File::open(&self.target).unwrap().seek(SeekFrom::End(0)).unwrap();
        }
        let found = rustix::fs::statvfs(&self.target).unwrap();
        found.f_blocks * found.f_frsize
    }
}

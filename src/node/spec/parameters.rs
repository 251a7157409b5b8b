//! StorageClass parameters.

use std::collections::{BTreeMap, HashMap};

use super::limits::{self, LimitChanges};
use crate::block::{Limits, luks};
use crate::choice::choose;
use crate::node::{Error, Result};
use crate::pool::{Claim, Provisioning};

#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    pub pool: String,
    pub provisioning: Provisioning,
    pub follows: bool,
    pub sector_size: Option<u32>,
    pub mkfs_options: String,
    pub is_encrypted: bool,
    pub limits: Limits,
    pub claim: Option<Claim>,
    /// As they were written.
    pub given: HashMap<String, String>,
}

pub(in crate::node) const SECTOR_SIZE: &str = "sectorSize";
const KEYS: [&str; 6] =
    ["pool", "provisioning", "mobility", SECTOR_SIZE, "mkfsOptions", "encrypted"];

pub(in crate::node) fn sector_size(text: &str) -> Result<u32> {
    Ok(choose(SECTOR_SIZE, text, &[("512", 512), ("4096", 4096)])?)
}

/// Sorts `given` under the spellings in `known`, trimmed. Keys that Kubernetes injects are passed
/// over.
pub(in crate::node) fn by_known_key<'a>(
    given: impl IntoIterator<Item = (&'a String, &'a String)>,
    known: &[&'static str],
) -> Result<BTreeMap<&'static str, &'a str>> {
    let choices: Vec<_> = known.iter().map(|key| (*key, *key)).collect();
    let mut values = BTreeMap::new();
    for (key, value) in given {
        let lower = key.trim().to_ascii_lowercase();
        if lower.starts_with("csi.storage.k8s.io/") || lower.starts_with("storage.kubernetes.io/") {
            continue;
        }
        if lower == "fstype" {
            return Err(Error::BadParameter {
                key: "fsType",
                problem: "write csi.storage.k8s.io/fstype".into(),
            });
        }
        let key = choose("parameter", key, &choices)?;
        if values
            .insert(key, value.trim())
            .is_some_and(|other| !other.eq_ignore_ascii_case(value.trim()))
        {
            return Err(Error::BadParameter {
                key,
                problem: "it is given twice, with different values".into(),
            });
        }
    }
    Ok(values)
}

impl Parameters {
    /// What an image takes on top of the size that was asked for.
    pub fn header_size(&self) -> u64 {
        if self.is_encrypted { luks::HEADER_SIZE } else { 0 }
    }

    pub fn parse(given: &HashMap<String, String>) -> Result<Self> {
        let injected = |key: &str| given.get(&format!("csi.storage.k8s.io/pvc/{key}")).cloned();
        let values = by_known_key(given, &[&KEYS[..], &limits::KEYS].concat())?;
        let mut parameters = Self {
            pool: "default".into(),
            provisioning: Provisioning::Thick,
            follows: false,
            sector_size: None,
            mkfs_options: String::new(),
            is_encrypted: false,
            limits: LimitChanges::among(&values)?.applied_to(Limits::default()),
            given: given.clone(),
            claim: injected("namespace")
                .zip(injected("name"))
                .map(|(namespace, name)| Claim { namespace, name }),
        };
        for (key, value) in values {
            match key {
                "pool" => parameters.pool = value.to_lowercase(),
                "provisioning" => {
                    let choices = [("thick", Provisioning::Thick), ("thin", Provisioning::Thin)];
                    parameters.provisioning = choose(key, value, &choices)?;
                }
                SECTOR_SIZE => parameters.sector_size = Some(sector_size(value)?),
                "mkfsOptions" => parameters.mkfs_options = value.into(),
                "mobility" => {
                    parameters.follows = choose(key, value, &[("pinned", false), ("follow", true)])?
                }
                "encrypted" => {
                    parameters.is_encrypted =
                        choose(key, value, &[("false", false), ("true", true)])?
                }
                _limit => {}
            }
        }
        Ok(parameters)
    }
}

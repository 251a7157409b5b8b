//! The node labels that tell the scheduler where a volume can be used.

use crate::pool::{ImageId, Key, Kind, Record};

pub const TOPOLOGY_KEY: &str = "bowline.csi/node";
/// With a shared pool's name, the key of the nodes that have it. A node that joins later thus
/// reaches old volumes.
const SHARED_KEY: &str = "bowline.csi/shared-";
/// A label's name has 63 characters.
pub const LONGEST_SHARED_NAME: usize = 56;

/// The nodes on which a volume can be attached.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Reach {
    Node(String),
    SharedPool(String),
    /// Those with the volume's own label. It is on `node` at present.
    Following {
        id: ImageId,
        node: String,
    },
}

impl Reach {
    /// That of a volume on `node`, in a pool that is shared under a name or is not.
    pub fn of(record: &Record, node: &str, shared_pool: Option<&str>) -> Self {
        match shared_pool {
            Some(name) => Self::SharedPool(name.into()),
            None if record.follows => Self::Following { id: record.id, node: node.into() },
            None => Self::Node(node.into()),
        }
    }

    /// The key and value of the label that those nodes have.
    pub fn label(&self) -> (String, String) {
        match self {
            Self::Node(node) => (TOPOLOGY_KEY.into(), topology_value(node)),
            Self::Following { id, .. } => (label_of(*id), "true".into()),
            Self::SharedPool(name) => (format!("{SHARED_KEY}{name}"), "true".into()),
        }
    }
}

pub fn label_of(id: ImageId) -> String {
    format!("{}/{id}", crate::DRIVER_NAME)
}

pub fn volume_of_label(key: &str) -> Option<ImageId> {
    ImageId::parse(Kind::Volume, key.strip_prefix(crate::DRIVER_NAME)?.strip_prefix('/')?)
}

pub fn is_shared_key(key: &str) -> bool {
    key.starts_with(SHARED_KEY)
}

/// The node's id if a Kubernetes label can hold it, and otherwise its start and a hash of all of
/// it.
pub fn topology_value(node: &str) -> String {
    let is_edge = |character: char| character.is_ascii_alphanumeric();
    let is_allowed = |character: char| is_edge(character) || "-_.".contains(character);
    if node.len() <= 63
        && node.chars().all(is_allowed)
        && node.starts_with(is_edge)
        && node.ends_with(is_edge)
    {
        return node.into();
    }
    let start: String = node
        .chars()
        .skip_while(|first| !is_edge(*first))
        .filter(|c| is_allowed(*c))
        .take(46)
        .collect();
    format!("{start}-{:.16}", Key::of(node).to_string()).trim_start_matches('-').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_stay_distinct_and_fit_a_label() {
        let [one, other] =
            ["1", "2"].map(|end| topology_value(&format!("{}{end}", "n".repeat(200))));
        assert_ne!(one, other);
        assert_eq!(one.len(), 63);
        assert_eq!(topology_value("node-1.example"), "node-1.example");
        assert_eq!(topology_value("节点").len(), 16);
    }
}

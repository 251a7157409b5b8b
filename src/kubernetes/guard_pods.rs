//! The pod that holds `kubectl drain` on a node, and the PodDisruptionBudget that protects it.

use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{Resource, ResourceExt};

use super::view::{has_ended, is_running};
use super::{Error, Kubernetes, Result, Watch, topology_value};

const LABEL: &str = "bowline.csi/guard";
const NODE: &str = "bowline.csi/guarded-node";
/// The chart makes it. Guards belong to it, and so go when the chart does.
const TEMPLATE: &str = "bowline-guard";

#[derive(Clone, PartialEq)]
pub struct GuardPod {
    pub node: String,
    pub is_running: bool,
    pub has_ended: bool,
}

fn node_of(object: &impl ResourceExt) -> Option<String> {
    object.annotations().get(NODE).cloned()
}

fn name_of(node: &str) -> String {
    format!("{TEMPLATE}-{}", topology_value(node))
}

impl Kubernetes {
    pub async fn watch_guard_pods(&self) -> Watch<GuardPod> {
        let read = |pod: &Pod| {
            Some(GuardPod {
                node: node_of(pod)?,
                is_running: is_running(pod),
                has_ended: has_ended(pod),
            })
        };
        self.own().watch(LABEL, read).await
    }

    /// The nodes that have a guard's budget.
    pub async fn watch_guard_budgets(&self) -> Watch<String> {
        self.own::<PodDisruptionBudget>().watch(LABEL, node_of).await
    }

    pub async fn create_guard_pod(&self, node: &str) -> Result<()> {
        self.own().create(&self.guard_pod(node).await?).await.map(drop)
    }

    pub async fn create_guard_budget(&self, node: &str) -> Result<()> {
        let labels = [(LABEL.into(), topology_value(node))].into();
        let spec = PodDisruptionBudgetSpec {
            min_available: Some(IntOrString::Int(1)),
            selector: Some(LabelSelector { match_labels: Some(labels), match_expressions: None }),
            ..Default::default()
        };
        let metadata = self.guard_pod(node).await?.metadata;
        self.own()
            .create(&PodDisruptionBudget { metadata, spec: Some(spec), status: None })
            .await
            .map(drop)
    }

    pub async fn delete_guard_pod(&self, node: &str) -> Result<()> {
        self.own::<Pod>().delete(&name_of(node), None).await
    }

    pub async fn delete_guard_budget(&self, node: &str) -> Result<()> {
        self.own::<PodDisruptionBudget>().delete(&name_of(node), None).await
    }

    async fn guard_pod(&self, node: &str) -> Result<Pod> {
        let template = self.own::<PodTemplate>().get(TEMPLATE).await?;
        let template =
            template.ok_or_else(|| Error(format!("the PodTemplate {TEMPLATE} is missing")))?;
        // A drain refuses outright to deal with a pod that has no controller.
        let owner = template.controller_owner_ref(&());
        let template = template.template.unwrap_or_default();
        let mut pod = Pod {
            metadata: template.metadata.unwrap_or_default(),
            spec: template.spec,
            status: None,
        };
        pod.metadata.name = Some(name_of(node));
        pod.owner_references_mut().extend(owner);
        pod.labels_mut().insert(LABEL.into(), topology_value(node));
        pod.annotations_mut().insert(NODE.into(), node.into());
        pod.spec.get_or_insert_default().node_name = Some(node.into());
        Ok(pod)
    }
}

//! Reads and writes objects of one kind, each request within a deadline.

use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, ListParams, Patch, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Kubernetes, Result};

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// What a type needs to be read from the API server and written to it.
pub trait Object:
    Resource + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K: Resource + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static> Object
    for K
{
}

/// The objects of one kind, in one namespace or in all.
pub struct Objects<K>(pub Api<K>);

impl Kubernetes {
    pub(super) fn all<K: Resource<DynamicType = ()>>(&self) -> Objects<K> {
        Objects(Api::all(self.client.clone()))
    }

    pub(super) fn within<K>(&self, namespace: &str) -> Objects<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Objects(Api::namespaced(self.client.clone(), namespace))
    }

    /// Those in the driver's own namespace.
    pub(super) fn own<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
    ) -> Objects<K> {
        self.within(self.client.default_namespace())
    }
}

impl<K: Object> Objects<K> {
    pub async fn get(&self, name: &str) -> Result<Option<K>> {
        if !is_object_name(name) {
            return Ok(None);
        }
        bounded(self.0.get_opt(name)).await
    }

    /// What `keep` takes from each object that has these labels.
    pub async fn list<T>(&self, labels: &str, keep: fn(&K) -> Option<T>) -> Result<Vec<T>> {
        let mut kept = Vec::new();
        let mut page = ListParams::default().labels(labels).limit(500);
        loop {
            let found = bounded(self.0.list(&page)).await?;
            kept.extend(found.items.iter().filter_map(keep));
            page.continue_token = found.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(kept);
            }
        }
    }

    /// Returns false if one of that name is there.
    pub async fn create(&self, object: &K) -> Result<bool> {
        let create = async {
            match self.0.create(&Default::default(), object).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
                created => created.map(|_| true),
            }
        };
        bounded(create).await
    }

    /// Applies a merge patch. Returns false if there is no object of that name.
    pub async fn merge(&self, name: &str, change: &(impl Serialize + Debug)) -> Result<bool> {
        let merge = async {
            match self.0.patch(name, &Default::default(), &Patch::Merge(change)).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(false),
                merged => merged.map(|_| true),
            }
        };
        bounded(merge).await
    }

    /// Creates the object, or merges it into the one of its name.
    pub async fn put(&self, object: &K) -> Result<()> {
        let name = object.name_any();
        // Another controller may create it in between.
        if !self.merge(&name, object).await? && !self.create(object).await? {
            self.merge(&name, object).await?;
        }
        Ok(())
    }

    /// With a uid, only that very object and not a later one of its name.
    pub async fn delete(&self, name: &str, uid: Option<String>) -> Result<()> {
        let only =
            DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
        bounded(self.0.delete_opt(name, &only)).await.map(drop)
    }

    /// Leaves an object that has changed since it had this resource version.
    pub async fn delete_unchanged(&self, name: &str, version: &str) -> Result<()> {
        let only = Preconditions { uid: None, resource_version: Some(version.into()) };
        let delete = async {
            match self.0.delete_opt(name, &DeleteParams::default().preconditions(only)).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => Ok(()),
                deleted => deleted.map(drop),
            }
        };
        bounded(delete).await
    }
}

/// The client's own limit is made for watches, and is minutes long.
pub async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(REQUEST_DEADLINE, request).await;
    Ok(answer.map_err(|elapsed| kube::Error::Service(elapsed.into()))??)
}

/// Whether an object could have this name. Other text must not become part of a URL.
pub fn is_object_name(name: &str) -> bool {
    let is_edge = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_edge)
            && label.ends_with(is_edge)
            && label.chars().all(|c| is_edge(c) || c == '-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

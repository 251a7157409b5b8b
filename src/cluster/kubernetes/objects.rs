//! Kubernetes objects as plain JSON. The driver reads a few fields of each kind, and the generated types
//! for them would be a tenth of the program.

use std::collections::HashMap;

use futures::StreamExt;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Kubernetes, Result, bounded, is_object_name};

/// The objects of one kind, in one namespace or in all.
#[derive(Clone)]
pub struct Objects(pub(super) Api<DynamicObject>);

/// What has been kept of each object, by uid. It is `None` until all have been listed.
pub type Mirror<T> = watch::Receiver<Option<HashMap<String, T>>>;

impl Kubernetes {
    pub(in crate::cluster) fn all<K: Resource<DynamicType = ()>>(&self) -> Objects {
        Objects(Api::all_with(self.client.clone(), &ApiResource::erase::<K>(&())))
    }

    /// With no namespace, the driver's own.
    pub(in crate::cluster) fn within<K: Resource<DynamicType = ()>>(&self, namespace: Option<&str>) -> Objects {
        let namespace = namespace.unwrap_or(self.client.default_namespace());
        Objects(Api::namespaced_with(self.client.clone(), namespace, &ApiResource::erase::<K>(&())))
    }
}

/// The text at a JSON pointer, or none.
pub fn text(object: &Value, pointer: &str) -> Option<String> {
    object.pointer(pointer)?.as_str().map(Into::into)
}

/// The list at a JSON pointer, or an empty one.
pub fn list<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

impl Objects {
    pub async fn get(&self, name: &str) -> Result<Option<Value>> {
        if !is_object_name(name) {
            return Ok(None);
        }
        Ok(bounded(self.0.get_opt(name)).await?.map(|object| json!(object)))
    }

    /// What `keep` takes from each object that has these labels.
    pub async fn list<T>(&self, labels: &str, keep: fn(&Value) -> Option<T>) -> Result<Vec<T>> {
        let (mut kept, mut page) = (Vec::new(), ListParams::default().labels(labels).limit(500));
        loop {
            let found = bounded(self.0.list(&page)).await?;
            kept.extend(found.items.iter().filter_map(|object| keep(&json!(object))));
            page.continue_token = found.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(kept);
            }
        }
    }

    /// Gives false if one of that name is there.
    pub async fn create(&self, object: Value) -> Result<bool> {
        let create = async {
            let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
            match self.0.create(&Default::default(), &object).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
                created => created.map(|_| true),
            }
        };
        bounded(create).await
    }

    /// Gives false if there is none of that name.
    pub async fn merge(&self, name: &str, change: &Value) -> Result<bool> {
        let merge = async {
            match self.0.patch(name, &Default::default(), &Patch::Merge(change)).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(false),
                merged => merged.map(|_| true),
            }
        };
        bounded(merge).await
    }

    /// Creates the object, or merges it into the one of its name.
    pub async fn put(&self, name: &str, object: &Value) -> Result<()> {
        let mut named = object.clone();
        named["metadata"]["name"] = name.into();
        // Another controller may create it in between.
        if !self.merge(name, object).await? && !self.create(named).await? {
            self.merge(name, object).await?;
        }
        Ok(())
    }

    /// With a uid, only that very object and not a later one of its name.
    pub async fn delete(&self, name: &str, uid: Option<String>) -> Result<()> {
        let only = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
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

    /// Follows, for ever, what `keep` takes from each object that has these labels.
    pub fn mirror<T: PartialEq + Send + Sync + 'static>(
        &self,
        labels: &str,
        keep: fn(&Value) -> Option<T>,
    ) -> Mirror<T> {
        self.mirror_chosen(watcher::Config::default().labels(labels), keep)
    }

    /// The same for the object of this name, which need not exist yet.
    pub fn mirror_one<T: PartialEq + Send + Sync + 'static>(
        &self,
        name: &str,
        keep: fn(&Value) -> Option<T>,
    ) -> Mirror<T> {
        self.mirror_chosen(watcher::Config::default().fields(&format!("metadata.name={name}")), keep)
    }

    fn mirror_chosen<T: PartialEq + Send + Sync + 'static>(
        &self,
        choice: watcher::Config,
        keep: fn(&Value) -> Option<T>,
    ) -> Mirror<T> {
        let (sender, mirror) = watch::channel(None);
        let mut events = self.events(choice);
        tokio::spawn(async move {
            let mut listing = HashMap::new();
            while let Some(event) = events.next().await {
                let read =
                    |object: &DynamicObject| (object.metadata.uid.clone().unwrap_or_default(), keep(&json!(object)));
                let (uid, kept) = match &event {
                    Event::Apply(object) | Event::InitApply(object) => read(object),
                    Event::Delete(object) => (read(object).0, None),
                    Event::Init | Event::InitDone => Default::default(),
                };
                match event {
                    Event::Init => listing.clear(),
                    Event::InitApply(_) => listing.extend(kept.map(|kept| (uid, kept))),
                    Event::InitDone => drop(sender.send_replace(Some(std::mem::take(&mut listing)))),
                    Event::Apply(_) | Event::Delete(_) => {
                        _ = sender.send_if_modified(|all| {
                            let all = all.get_or_insert_default();
                            let is_news = all.remove(&uid) != kept;
                            all.extend(kept.map(|kept| (uid, kept)));
                            is_news
                        })
                    }
                }
            }
        });
        mirror
    }

    fn events(&self, choice: watcher::Config) -> futures::stream::BoxStream<'static, Event<DynamicObject>> {
        let events = watcher::watcher(self.0.clone(), choice.any_semantic()).default_backoff();
        let log = |error: &watcher::Error| tracing::warn!(%error, "cannot watch Kubernetes");
        events.filter_map(move |event| std::future::ready(event.inspect_err(log).ok())).boxed()
    }
}

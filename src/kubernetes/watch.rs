//! Follows objects with a reflector that stores only what Bowline reads of each.
//!
//! Whole pods would take kilobytes each, and most pods of a cluster are of no interest.

use std::borrow::Cow;

use futures::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};
use tokio::sync::watch;

use super::objects::{Object, Objects};

/// What is kept of one object. An object of no interest has no value, and is not stored.
#[derive(Clone)]
struct Kept<T> {
    uid: Box<str>,
    value: Option<T>,
}

/// The store wants a kind and a name. Here each store has one kind, and the uid is the name.
impl<T> reflector::Lookup for Kept<T> {
    type DynamicType = ();

    fn kind((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.uid))
    }

    fn namespace(&self) -> Option<Cow<'_, str>> {
        None
    }

    fn resource_version(&self) -> Option<Cow<'_, str>> {
        None
    }

    fn uid(&self) -> Option<Cow<'_, str>> {
        self.name()
    }
}

/// The present state of some objects. It is kept up to date for as long as the process lives.
#[derive(Clone)]
pub struct Watch<T: 'static> {
    store: Store<Kept<T>>,
    changes: watch::Receiver<()>,
}

impl<T: Clone> Watch<T> {
    pub fn all(&self) -> Vec<T> {
        self.filter(|_| true)
    }

    pub fn filter(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let found = self.store.state_filter(|kept| kept.value.as_ref().is_some_and(&is_wanted));
        found.iter().filter_map(|kept| kept.value.clone()).collect()
    }

    /// Waits until [`Self::all`] may give something new.
    pub async fn changed(&mut self) {
        self.changes.changed().await.expect("the watch runs for as long as the process");
    }
}

impl<K: Object> Objects<K> {
    /// Follows what `keep` takes from each object that has these labels. Waits for the first
    /// listing.
    pub async fn watch<T>(self, labels: &str, keep: fn(&K) -> Option<T>) -> Watch<T>
    where
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        self.watch_chosen(watcher::Config::default().labels(labels), keep).await
    }

    /// The same for the object of this name, which need not exist yet.
    pub async fn watch_one<T>(self, name: &str, keep: fn(&K) -> Option<T>) -> Watch<T>
    where
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        self.watch_chosen(watcher::Config::default().fields(&format!("metadata.name={name}")), keep)
            .await
    }

    async fn watch_chosen<T>(self, choice: watcher::Config, keep: fn(&K) -> Option<T>) -> Watch<T>
    where
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        let (store, mut writer) = reflector::store();
        let (notify, changes) = watch::channel(());
        let mut watch = Watch { store: store.clone(), changes };
        let mut events = watcher::watcher(self.0, choice.any_semantic()).default_backoff().boxed();
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                let event =
                    event.inspect_err(|error| tracing::warn!(%error, "cannot watch Kubernetes"));
                if let Some(news) = event.ok().and_then(|event| news_in(event, keep, &store)) {
                    writer.apply_watcher_event(&news);
                    if !matches!(news, Event::Init | Event::InitApply(_)) {
                        notify.send_replace(());
                    }
                }
            }
        });
        watch.changed().await;
        watch
    }
}

/// Returns `None` if the event changes nothing that is kept.
fn news_in<K: Resource, T: Clone + PartialEq>(
    event: Event<K>,
    keep: fn(&K) -> Option<T>,
    store: &Store<Kept<T>>,
) -> Option<Event<Kept<T>>> {
    let kept = |object: &K, value| Kept { uid: object.uid().unwrap_or_default().into(), value };
    let now = match event {
        Event::Init => return Some(Event::Init),
        Event::InitApply(object) => {
            return Some(Event::InitApply(kept(&object, Some(keep(&object)?))));
        }
        Event::InitDone => return Some(Event::InitDone),
        Event::Apply(object) => kept(&object, keep(&object)),
        Event::Delete(object) => kept(&object, None),
    };
    let before = store.get(&ObjectRef::new(&now.uid));
    let is_news = before.as_ref().and_then(|before| before.value.as_ref()) != now.value.as_ref();
    is_news.then(|| if now.value.is_some() { Event::Apply(now) } else { Event::Delete(now) })
}

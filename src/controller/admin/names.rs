//! Works out which volume, snapshot or node an operator means.

use futures::future::join_all;

use crate::controller::{Controller, Error, Located, Result};
use crate::node::{Entry, Scope};
use crate::pool::{ImageId, Key, Kind};

impl Controller {
    /// The volume with this id, or this name, which is also its PV's, or this claim, as
    /// NAMESPACE/NAME.
    pub(super) async fn resolve(&self, given: &str) -> Result<Located> {
        let given = given.trim().to_ascii_lowercase();
        if given.contains('/') {
            let found = self.only_one(Scope::Volumes, &given).await?;
            return self.locator.get(found.ok_or(Error::NoSuchVolume(given))?.id).await;
        }
        let key = Key::of(&given);
        if let Some(id) =
            ImageId::parse(Kind::Volume, &given).or_else(|| self.registry.moved_volume_with(key))
        {
            return self.locator.get(id).await;
        }
        let in_pool = |pool| self.locator.find(ImageId { kind: Kind::Volume, pool, key });
        let mut answers = join_all(self.registry.pools().into_iter().map(in_pool)).await;
        answers.sort_by_key(|answer| !matches!(answer, Ok(Some(_))));
        let answer = answers.into_iter().find_map(Result::transpose);
        answer.unwrap_or(Err(Error::NoSuchVolume(given)))
    }

    /// The same or, failing that, a deleted volume or a snapshot.
    pub(super) async fn resolve_image(&self, given: &str) -> Result<ImageId> {
        if let Ok(id) = given.trim().to_ascii_lowercase().parse() {
            return Ok(id);
        }
        let unknown = match self.resolve(given).await {
            Err(unknown @ Error::NoSuchVolume(_)) => unknown,
            found => return Ok(found?.image.id),
        };
        for scope in [Scope::Deleted, Scope::Snapshots] {
            if let Some(found) = self.only_one(scope, given).await? {
                return Ok(found.id);
            }
        }
        Err(unknown)
    }

    /// The image that is called so. While a pool is silent, only an id is sure to mean one.
    pub(super) async fn only_one(&self, scope: Scope, given: &str) -> Result<Option<Entry>> {
        let survey = self.registry.survey(scope).await;
        let id = given.trim().to_ascii_lowercase().parse().ok();
        let was_it = |image: &Entry| scope == Scope::Deleted && id.is_some() && image.source == id;
        let meant: Vec<_> =
            survey.images.iter().filter(|image| image.is_called(given) || was_it(image)).collect();
        match (&meant[..], survey.gaps().next().filter(|_| id.is_none() || meant.is_empty())) {
            (_, Some((pool, why))) => Err(Error::PoolProblem(format!(
                "{given:?} may be in pool {:?} on {:?}: {}; name it by its id",
                pool.name, pool.node, why.message
            ))),
            ([] | [_], None) => Ok(meant.first().copied().cloned()),
            (all, None) => Err(Error::Ambiguous {
                given: given.into(),
                ids: all.iter().map(|image| image.id.to_string()).collect(),
            }),
        }
    }

    /// A node's name as it is spelt, if there is one that differs only in case.
    pub(super) fn spelling_of(&self, given: &str) -> String {
        let given = given.trim();
        let names = self.registry.members().iter().map(|member| member.name()).collect::<Vec<_>>();
        let found = names
            .iter()
            .filter(|name| name.eq_ignore_ascii_case(given))
            .max_by_key(|name| *name == given);
        found.map_or(given, String::as_str).into()
    }
}

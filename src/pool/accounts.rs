//! The books of a shared pool, as its nodes keep them together: the terms of every promise, in one
//! file.
//!
//! A node promises by committing the next generation, and judges again if another was first. That
//! takes no lock, so a node that is cut off holds nobody up. The records can rebuild all of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use super::books::{Promise, Terms};
use super::generations::Generations;
use super::ledger::Ledger;
use super::{ImageId, Result};
use crate::os::Context;

pub const BOOKS: &str = "books";
/// Room for some 400,000 images.
const LARGEST: u64 = 64 << 20;

pub(super) struct Accounts {
    folder: File,
    /// The generation that this node's books show.
    seen: AtomicU64,
}

impl Accounts {
    pub fn open(pool: &Path) -> Result<Self> {
        let path = pool.join(BOOKS);
        let folder = File::open(&path)
            .or_else(|_| std::fs::create_dir_all(&path).and_then(|()| File::open(&path)));
        Ok(Self { folder: folder.doing(format_args!("open {path:?}"))?, seen: 0.into() })
    }
}

impl Ledger {
    /// Learns what other nodes have promised. Returns a number that changes whenever there is news.
    pub fn catch_up(&self) -> Result<u64> {
        let Some(accounts) = &self.accounts else { return Ok(0) };
        let _admission = self.disk.admission.lock();
        self.read(accounts)
    }

    /// Changes that number, so that every node looks at the records of the volumes that it holds.
    pub fn announce(&self) -> Result<()> {
        let Some(accounts) = &self.accounts else { return Ok(()) };
        let _admission = self.disk.admission.lock();
        while !self.write(accounts, self.read(accounts)?, &self.terms())? {}
        Ok(())
    }

    /// Books what `decide` gives for `id`, judged with every other node's promises in view.
    pub(super) fn book(
        &self,
        id: ImageId,
        decide: impl Fn() -> Result<Option<Promise>>,
    ) -> Result<()> {
        let _admission = self.disk.admission.lock();
        let promise = loop {
            let Some(accounts) = &self.accounts else { break decide()? };
            let generation = self.read(accounts)?;
            let promise = decide()?;
            let mut all = self.terms();
            let terms = promise.as_ref().map(|promise| promise.terms);
            let before = match terms {
                Some(terms) => all.insert(id, terms),
                None => all.remove(&id),
            };
            if before == terms || self.write(accounts, generation, &all)? {
                break promise;
            }
        };
        self.disk.books.lock().set(id, promise);
        Ok(())
    }

    fn read(&self, accounts: &Accounts) -> Result<u64> {
        let generations = Generations(&accounts.folder);
        let seen = accounts.seen.load(Ordering::Relaxed);
        if generations.newest().doing("read the pool's books")? == seen {
            return Ok(seen);
        }
        let (generation, text) =
            generations.read(LARGEST).doing("read the pool's books")?.unwrap_or_default();
        match serde_json::from_slice::<BTreeMap<ImageId, Terms>>(&text) {
            Ok(theirs) => {
                let ours = self.terms();
                let mut books = self.disk.books.lock();
                ours.keys()
                    .filter(|id| !theirs.contains_key(id))
                    .for_each(|id| books.set(*id, None));
                for (id, terms) in
                    theirs.into_iter().filter(|(id, terms)| ours.get(id) != Some(terms))
                {
                    books.set(id, Some(Promise { terms, ..self.nothing() }));
                    books.measurement.outdate();
                }
            }
            Err(error) => {
                tracing::warn!(%error, "the pool's books are damaged, so this node goes by its own")
            }
        }
        accounts.seen.store(generation, Ordering::Relaxed);
        Ok(generation)
    }

    /// Returns false if another node has written since `base`.
    fn write(
        &self,
        accounts: &Accounts,
        base: u64,
        all: &BTreeMap<ImageId, Terms>,
    ) -> Result<bool> {
        let text = serde_json::to_vec(all).expect("terms hold only strings and numbers");
        let is_written =
            Generations(&accounts.folder).commit(base, &text).doing("write the pool's books")?;
        accounts.seen.store(base + u64::from(is_written), Ordering::Relaxed);
        Ok(is_written)
    }
}

//! A database in miniature: it appends numbered blocks, and knows which of them were acknowledged.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Volume, eventually, noise};

const BLOCK: u64 = 4096;

pub struct Writer {
    state: Arc<State>,
    thread: Option<JoinHandle<std::io::Result<()>>>,
}

#[derive(Default)]
struct State {
    acknowledged: AtomicU64,
    longest_micros: AtomicU64,
    stop: AtomicBool,
}

impl Writer {
    /// Writes block N to each volume in turn, syncing each, before it goes on to the next N.
    pub fn start(volumes: &[&Volume]) -> Self {
        let open = |volume: &&Volume| {
            super::write_synced(&volume.data_path(), &[]).unwrap();
            File::options().write(true).open(volume.data_path()).unwrap()
        };
        let (files, state): (Vec<_>, _) =
            (volumes.iter().map(open).collect(), Arc::new(State::default()));
        let shared = Arc::clone(&state);
        let thread = std::thread::spawn(move || {
            for number in (0..).take_while(|_| !shared.stop.load(SeqCst)) {
                let started = Instant::now();
                files.iter().try_for_each(|file| {
                    file.write_all_at(&noise(number, BLOCK), number * BLOCK)
                        .and_then(|()| file.sync_data())
                })?;
                shared
                    .longest_micros
                    .fetch_max(started.elapsed().as_micros().try_into().unwrap(), SeqCst);
                shared.acknowledged.store(number + 1, SeqCst);
                std::thread::sleep(Duration::from_micros(500));
            }
            Ok(())
        });
        let writer = Self { state, thread: Some(thread) };
        writer.await_progress();
        writer
    }

    pub fn acknowledged(&self) -> u64 {
        self.state.acknowledged.load(SeqCst)
    }

    pub fn has_failed(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    #[track_caller]
    pub fn await_progress(&self) {
        let before = self.acknowledged();
        eventually("the writer to get on", || (self.acknowledged() > before + 2).then_some(()));
    }

    /// The longest that one round has taken since this was last asked.
    pub fn longest_pause(&self) -> Duration {
        Duration::from_micros(self.state.longest_micros.swap(0, SeqCst))
    }

    /// Returns how many blocks were acknowledged, and the error that ended the writing, if one did.
    pub fn stop(mut self) -> (u64, std::io::Result<()>) {
        self.state.stop.store(true, SeqCst);
        let outcome = self.thread.take().unwrap().join().unwrap();
        (self.acknowledged(), outcome)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.state.stop.store(true, SeqCst);
    }
}

/// How many of a writer's blocks the volume holds, from the first on.
pub fn blocks_in(volume: &Volume) -> u64 {
    let (Ok(file), mut block) = (File::open(volume.data_path()), [0; 4096]) else { return 0 };
    (0..)
        .find(|number| {
            file.read_exact_at(&mut block, number * BLOCK).is_err()
                || block[..] != noise(*number, BLOCK)
        })
        .unwrap()
}

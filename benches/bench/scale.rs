//! A node with 1,000 volumes in use and 1,000 idle, beside one with 10. They share a kernel, and so
//! its growth.

use std::fs;
use std::time::Duration;

use crate::lifecycle::{CALLS, through_bowline};
use crate::rig::{Claim, GIB, MIB, Sandbox, Server, Volume, names_in};
use crate::{in_turns, median, timed, verdict};

const IDLE_FOR: Duration = Duration::from_secs(20);

fn on_four_threads<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let parts = [0, 1, 2, 3].map(|first| {
            scope.spawn(move || (first..count).step_by(4).map(work).collect::<Vec<_>>())
        });
        parts.into_iter().flat_map(|part| part.join().unwrap()).collect()
    })
}

/// The seconds that a process's present threads have run.
fn processor_time(server: &Server) -> f64 {
    let tasks = std::path::PathBuf::from(format!("/proc/{}/task", server.pid()));
    let of_task = |task: &String| {
        fs::read_to_string(tasks.join(task).join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    names_in(&tasks).iter().filter_map(of_task).sum::<f64>() / 1e9
}

pub fn run() {
    let sandbox = Sandbox::new();
    let [small, mut large] = ["small", "large"].map(|name| {
        let pool = format!("--pool=default={}", sandbox.path(name).display());
        Server::start(&sandbox, name, &["serve", "--node-id=node-a", "--max-volumes=2000", &pool])
    });
    let claim =
        |server: &Server, name: &str| Claim::new(&server.csi, &sandbox, name).thin().size(16 * MIB);
    let mut volumes = on_four_threads(10, |nth| claim(&small, &nth.to_string()).up());
    volumes.extend(on_four_threads(1000, |nth| claim(&large, &nth.to_string()).up()));
    on_four_threads(1000, |nth| claim(&large, &format!("idle {nth}")).create());

    let mut samples = [(); 2].map(|()| [const { Vec::new() }; 11]);
    for round in 0..202 {
        let (server, held) =
            if round % 2 == 0 { (&small, &volumes[0]) } else { (&large, &volumes[10]) };
        std::thread::sleep(Duration::from_millis(30));
        let life = through_bowline(&claim(server, "bench").with("provisioning", "thick").size(GIB));
        let polls = [
            timed(|| held.stats().unwrap()),
            timed(|| held.get().unwrap()),
            timed(|| server.csi.room(&[])),
        ];
        samples[round % 2]
            .iter_mut()
            .zip(life.into_iter().chain(polls))
            .for_each(|(all, time)| all.push(time));
    }
    let [few, many] = samples.map(|calls| calls.map(median));
    let names = CALLS.into_iter().chain(["stats", "get", "capacity"]);
    let each = names
        .enumerate()
        .map(|(nth, call)| format!("{call} {:.2} ms {:.2}x", many[nth], many[nth] / few[nth]));
    let worst = many.iter().zip(few).map(|(many, few)| many / few).fold(0.0, f64::max);
    println!(
        "beside 10 volumes: {}\n  at worst {worst:.2}x; at most 1.25x: {}",
        each.collect::<Vec<_>>().join(", "),
        verdict(worst <= 1.25)
    );

    // Idle threads end after ten seconds.
    std::thread::sleep(Duration::from_secs(11));
    let resident = large.status("VmRSS") as f64 / 1024.0;
    let before = processor_time(&large);
    std::thread::sleep(IDLE_FOR);
    let share = (processor_time(&large) - before) / IDLE_FOR.as_secs_f64() * 100.0;
    println!("resident: {resident:.1} MiB; under 20: {}", verdict(resident < 20.0));
    println!("idle: {share:.4}% of a core; under 0.1%: {}", verdict(share < 0.1));
    let command = |words: &[&str]| timed(|| large.command(words).unwrap());
    let [list, table, check] = in_turns(
        5,
        [&mut || timed(|| large.csi.list().unwrap()), &mut || command(&["volumes"]), &mut || {
            command(&["check"])
        }],
    );
    println!(
        "all 2,000: ListVolumes {list:.0} ms, `bowline volumes` {table:.0} ms, `bowline check` {check:.0} ms"
    );
    let [restart] = in_turns(3, [&mut || timed(|| large.restart())]);
    println!("from a kill to serving: {restart:.0} ms; under 1 s: {}", verdict(restart < 1000.0));
    on_four_threads(volumes.len(), |nth| Volume::down(&volumes[nth]));
}

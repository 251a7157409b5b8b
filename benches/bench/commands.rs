//! Import and export, beside `cp` and `sync`, with nothing in the cache.

use std::fs;
use std::path::Path;

use crate::rig::{GIB, MIB, Rig, noise};
use crate::{in_turns, sh, timed};

pub fn run() {
    let rig = Rig::new();
    let [image, tree, copy] = ["image", "tree", "copy"].map(|name| rig.sandbox.path(name));
    let file = fs::File::create(&image).unwrap();
    let data = noise(1, 64 * MIB);
    (0..16).for_each(|nth| {
        std::os::unix::fs::FileExt::write_all_at(&file, &data, nth * 256 * MIB).unwrap()
    });
    file.set_len(4 * GIB).unwrap();
    for nth in 0..20_000 {
        let folder = tree.join((nth / 100).to_string());
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(nth.to_string()), &data[..16384]))
            .unwrap();
    }
    let evict = |source: &Path| {
        sh!("sync", "--file-system", source);
        let files = walkdir::WalkDir::new(source)
            .into_iter()
            .map(|entry| fs::File::open(entry.unwrap().path()).unwrap());
        files.for_each(|file| {
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap()
        });
    };
    let import = |source: &Path, flags: &[&str]| {
        let words = [&["import", source.to_str().unwrap(), "--claim=bench"], flags].concat();
        rig.claim("").of_manifests(&rig.server.json(&words))
    };
    let compare = |what: &str, source: &Path, work: &dyn Fn() -> f64| {
        let mut cp = || {
            evict(source);
            let time = timed(|| {
                [sh!("cp", "--archive", source, copy), sh!("sync", "--file-system", copy)]
            });
            (time, sh!("rm", "-r", copy)).0
        };
        let [ours, cp] = in_turns(3, [&mut || (evict(source), work()).1, &mut cp]);
        println!("{what}: {ours:.0} ms; cp and sync {cp:.0} ms, {:.2}x", cp / ours);
    };
    for (what, source, flags) in [
        ("import, 1 GiB of a 4 GiB image", &image, &["--block"][..]),
        ("import, 20,000 files of 16 KiB", &tree, &[]),
    ] {
        compare(what, source, &|| {
            let mut made = None;
            let time = timed(|| made = Some(import(source, flags)));
            (time, made.unwrap().delete().unwrap()).0
        });
    }
    let volume = import(&image, &["--block", "-pprovisioning=thin"]);
    compare("export of that image", &rig.image(&volume), &|| {
        (
            timed(|| rig.server.command(&["export", &volume.id, copy.to_str().unwrap()]).unwrap()),
            fs::remove_file(&copy).unwrap(),
        )
            .0
    });
}

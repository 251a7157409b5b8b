//! Marks the gaps between durable steps, where tests kill the driver.

/// Does nothing: the `failpoints` feature is off.
#[cfg(not(feature = "failpoints"))]
pub fn reached(_name: &str) {}

#[cfg(not(feature = "failpoints"))]
pub fn skips(_name: &str) -> bool {
    false
}

/// Counts down the number in the file that `BOWLINE_FAILPOINT_FILE` names, and dies at zero as if
/// by `kill -9`, leaving the name of the point in that file. After `hold `, it waits there instead
/// until the file is removed, and so do other threads at their next points. After `stall `, those
/// go on.
#[cfg(feature = "failpoints")]
pub fn reached(name: &str) {
    static COUNTDOWN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let Some(path) = std::env::var_os("BOWLINE_FAILPOINT_FILE").map(std::path::PathBuf::from)
    else {
        return;
    };
    let one_at_a_time = COUNTDOWN.lock();
    let Ok(text) = std::fs::read_to_string(&path) else { return };
    let (verb, point) = text.split_at(
        ["hold ", "stall "]
            .iter()
            .find(|verb| text.starts_with(**verb))
            .map_or(0, |verb| verb.len()),
    );
    match point.parse::<u32>() {
        Ok(left) if left > 0 => {
            std::fs::write(&path, format!("{verb}{}", left - 1)).expect("count down")
        }
        Err(_) if point != name => {}
        _ if verb.is_empty() => {
            std::fs::write(&path, format!("killed at {name}")).expect("name the point");
            nix::sys::signal::kill(nix::unistd::getpid(), nix::sys::signal::SIGKILL).expect("die");
        }
        _ => {
            std::fs::write(&path, format!("held at {name}")).expect("name the point");
            let _others_wait = (verb == "hold ").then_some(one_at_a_time);
            while path.exists() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
}

/// Whether that file says `skip NAME`. A test takes a step out, to show that it would notice.
#[cfg(feature = "failpoints")]
pub fn skips(name: &str) -> bool {
    let text = || std::fs::read_to_string(std::env::var_os("BOWLINE_FAILPOINT_FILE")?).ok();
    text().is_some_and(|text| text.strip_prefix("skip ") == Some(name))
}

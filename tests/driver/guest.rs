//! Runs this very test program on an older kernel. That is also where ext4 is grown online, and
//! volumes are encrypted and limited.

/// These say little about the kernel, and would take an hour on an emulated processor. `nfs` has a
/// guest of its own.
const LEFT_OUT: &[&str] = &[
    "guest::",
    "ageing::",
    "records::",
    "sizes::",
    "commands::",
    "imports::",
    "mending::",
    "metrics::",
    "bad_input::",
    "kills::",
    "model::",
    "split::",
    "transfer::",
    "groups::",
    "hung_pools::",
    "server::",
    "shared::",
    "failover::",
    "races::",
    "moves::",
    "nfs::",
    "ceph::",
];

#[test]
fn the_integration_tests_pass_on_linux_6_1() {
    let only = std::env::var("BOWLINE_GUEST_TESTS").unwrap_or_default();
    crate::rig::guest::run(&format!(
        "--include-ignored {} {only}",
        LEFT_OUT.iter().map(|module| format!("--skip={module} ")).collect::<String>()
    ));
}

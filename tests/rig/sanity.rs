//! Runs csi-sanity.

use super::{Sandbox, Server, tool};

/// Why a spec may be skipped. Any other reason means that a capability was lost.
const NOT_OFFERED: [&str; 5] = [
    // Snapshots can be restored anywhere, so they have no topology.
    "snapshot_accessibility_constraints",
    "controllerlistvolumehealth",
    // These two are the alpha call by which a controller answers for a node.
    "controllergetnodeinfo",
    "controller_get_node_info",
    // This one has a run of its own.
    "testnodevolumeattachlimit",
];

/// Asserts that it succeeds, and gives its report.
pub fn run(sandbox: &Sandbox, controller: &Server, node: &Server, flags: &[&str]) -> String {
    std::fs::create_dir_all(sandbox.path("kubelet")).unwrap();
    let mut command = std::process::Command::new(tool("csi-sanity"));
    command.arg(format!("--csi.endpoint={}", node.socket.display()));
    command.arg(format!("--csi.controllerendpoint={}", controller.socket.display()));
    command.arg(format!("--csi.mountdir={}", sandbox.path("kubelet/mount").display()));
    command.arg(format!("--csi.stagingdir={}", sandbox.path("kubelet/staging").display()));
    std::fs::write(sandbox.path("limits.yaml"), "readIops: \"0\"").unwrap();
    command.arg(format!(
        "--csi.testvolumemutableparameters={}",
        sandbox.path("limits.yaml").display()
    ));
    super::run(
        command
            .args(["--csi.testvolumesize=335544320", "--ginkgo.no-color", "--ginkgo.v"])
            .args(flags),
    )
}

/// Also asserts that nothing was skipped that the driver offers.
pub fn pass(sandbox: &Sandbox, controller: &Server, node: &Server, flags: &[&str]) {
    let report = run(sandbox, controller, node, flags);
    for reason in report.lines().filter_map(|line| line.trim().strip_prefix("[SKIPPED] ")) {
        let is_expected = reason.starts_with("in [")
            || NOT_OFFERED.iter().any(|word| reason.to_lowercase().contains(word));
        assert!(is_expected, "csi-sanity skipped a spec: {reason}");
    }
    println!(
        "csi-sanity {flags:?}: {}",
        report.lines().find(|line| line.starts_with("SUCCESS!")).unwrap()
    );
}

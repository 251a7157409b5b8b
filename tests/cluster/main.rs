//! Bowline on real Kubernetes: two kubelets, the upstream sidecars, the chart and the image.

#[path = "../rig/mod.rs"]
mod rig;

mod chart;
mod failures;
mod mobility;
mod notes;
mod operating;
mod shared;
mod snapshots;
mod volumes;

use rig::kubernetes::Kubernetes;

/// A cluster takes a while to start and most of this machine, so one serves every scenario in turn.
/// `BOWLINE_SCENARIO` picks those whose names contain it.
#[test]
fn on_a_cluster_of_two_nodes() {
    let only = std::env::var("BOWLINE_SCENARIO").unwrap_or_default();
    let mut cluster = Kubernetes::start("1s");
    cluster.install(volumes::CLASSES);
    macro_rules! scenarios {
        ($($scenario:path),* $(,)?) => {$(
            if stringify!($scenario).contains(&only) {
                let started = std::time::Instant::now();
                $scenario(&mut cluster);
                cluster.clear();
                println!("passed in {:.0?}: {}", started.elapsed(), stringify!($scenario));
            }
        )*};
    }
    scenarios!(
        volumes::the_readmes_claim_gets_a_volume,
        volumes::every_kind_works_on_both_nodes,
        volumes::pods_get_what_their_specs_ask_for,
        volumes::claims_grow_report_usage_and_go_where_there_is_room,
        volumes::a_claim_that_asked_for_too_much_can_be_corrected,
        operating::the_manuals_class_and_claim_work,
        operating::the_resizer_applies_an_attributes_class,
        snapshots::snapshots_and_clones_are_restored_on_the_other_node,
        shared::a_pod_moves_between_nodes_and_fails_over_from_a_killed_one,
        mobility::a_database_stays_through_restarts_and_moves_on_a_drain,
        failures::a_writer_sees_no_error_while_everything_around_it_restarts,
        failures::a_rebooted_node_gets_its_pods_and_data_back,
        failures::a_disk_that_fails_to_mount_at_boot_does_not_become_a_new_pool,
        operating::volumes_are_mended_brought_in_and_outlive_the_control_plane,
        failures::a_deleted_node_frees_its_volumes_and_its_disk_can_return,
        failures::uninstalling_keeps_the_data_and_attach_can_be_turned_off,
    );
}

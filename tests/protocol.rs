//! Bowline against the CSI specification's own definition, and against csi-sanity.

mod rig;

use std::collections::BTreeSet;
use std::path::Path;

use prost_types::{DescriptorProto, EnumDescriptorProto};

use rig::Rig;

/// One line for each method, message, field and enum value in `folder/csi.proto`.
fn facts(folder: &Path) -> BTreeSet<String> {
    let file = protox::compile(["csi.proto"], [folder]).unwrap().file.pop().unwrap();
    let mut facts = BTreeSet::from([format!("package {} {}", file.package(), file.syntax())]);
    for service in &file.service {
        facts.extend(service.method.iter().map(|method| {
            let streams = (method.client_streaming(), method.server_streaming());
            format!(
                "{}.{}({}) {} {streams:?}",
                service.name(),
                method.name(),
                method.input_type(),
                method.output_type()
            )
        }));
    }
    describe("", &file.message_type, &file.enum_type, &mut facts);
    facts
}

fn describe(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    facts: &mut BTreeSet<String>,
) {
    for kind in enums {
        facts.extend(
            kind.value.iter().map(|value| {
                format!("{scope}{}.{} = {}", kind.name(), value.name(), value.number())
            }),
        );
        facts.extend(
            kind.reserved_range
                .iter()
                .map(|range| format!("{scope}{} reserves {range:?}", kind.name())),
        );
    }
    for message in messages {
        let scope = format!("{scope}{}.", message.name());
        facts.insert(format!("{scope} reserves {:?}", message.reserved_range));
        for field in &message.field {
            let oneof = field
                .oneof_index
                .map(|index| message.oneof_decl[usize::try_from(index).unwrap()].name());
            let kind = (field.label(), field.r#type(), field.type_name(), oneof);
            facts.insert(format!("{scope}{} = {} {kind:?}", field.name(), field.number()));
        }
        describe(&scope, &message.nested_type, &message.enum_type, facts);
    }
}

#[test]
fn the_proto_file_matches_the_specification_that_csi_sanity_speaks() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let module = "github.com/container-storage-interface/spec";
    let theirs = sh!(
        "go",
        "-C",
        project.join("tests/tools/csi-sanity"),
        "list",
        "-m",
        "-f",
        "{{.Dir}}",
        module
    );
    let ours = facts(&project.join("proto"));
    let theirs = facts(Path::new(&theirs));
    assert!(theirs.len() > 400);
    assert_eq!(ours.symmetric_difference(&theirs).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn csi_sanity_passes_with_mount_and_block_volumes() {
    let rig = Rig::new();
    for access in ["mount", "block"] {
        rig::sanity::pass(
            &rig.sandbox,
            &rig.server,
            &rig.server,
            &[&format!("--csi.testvolumeaccesstype={access}")],
        );
        rig.assert_nothing_left();
    }
}

#[test]
fn csi_sanity_meets_the_attach_limit() {
    let rig = Rig::with(&["--max-volumes=3"]);
    let flags = ["--csi.testnodevolumeattachlimit", "--ginkgo.focus=max attach limit"];
    assert!(rig::sanity::run(&rig.sandbox, &rig.server, &rig.server, &flags).contains(" 1 Passed"));
}

#[test]
fn csi_sanity_passes_against_a_controller_and_a_node() {
    // It creates volumes with no topology and expects them on its one node, so the other has no
    // room.
    let split = rig::split::Split::on_disks([("xfs", 20 * rig::GIB), ("ext4", 64 * rig::MIB)], &[]);
    for access in ["mount", "block"] {
        rig::sanity::pass(
            &split.sandbox,
            &split.controller,
            &split.nodes[0],
            &[&format!("--csi.testvolumeaccesstype={access}")],
        );
        split.assert_nothing_left();
    }
}

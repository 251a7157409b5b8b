//! No input panics, reaches a shell or leaves its pool.

use bowline_csi::block::{Filesystem, MkfsOptions, MountOptions};
use bowline_csi::node::{Parameters, max_freeze};
use bowline_csi::pool::{ImageId, Key, Kind, PoolId, Record};
use bowline_csi::quantity::Bytes;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::rig::client::map;
use crate::rig::{Code, MIB, Rig, Volume, names_in};

/// Any text, with more than its share of what parsers look for.
fn text() -> impl Strategy<Value = String> {
    let pieces = r#"(\PC|[\x00\n\t ,="'\\/.^$;`-]|[0-9]{1,22}|vol-|\.\./|-[OELdm] |[kMgT]i?|pool|thin|ro|context=|maxFreeze){0,12}"#;
    proptest::string::string_regex(pieces).unwrap()
}

fn scrambled_case(word: &str, mask: u32) -> String {
    let flip = |(index, letter): (usize, char)| {
        if mask >> (index % 32) & 1 == 1 {
            letter.to_ascii_uppercase()
        } else {
            letter.to_ascii_lowercase()
        }
    };
    word.chars().enumerate().map(flip).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn parsers_answer_whatever_they_are_given(one in text(), other in text()) {
        if let Ok(Bytes(bytes)) = one.parse() {
            prop_assert!(bytes < 1 << 63);
        }
        if let Err(error) = MountOptions::parse(&[one.clone(), other.clone()]) {
            prop_assert!(!error.to_string().contains('\n'));
        }
        for given in [map(&[(&one, &other)]), map(&[("sectorSize", &one)]), map(&[("maxFreeze", &one)])] {
            let errors = [Parameters::parse(&given).err(), max_freeze(&given).err()];
            prop_assert!(errors.iter().flatten().all(|error| !error.to_string().contains('\n')));
        }
        for filesystem in Filesystem::ALL {
            let is_accepted = MkfsOptions::parse(filesystem, &format!("-m {one}/x")).is_ok();
            prop_assert!(!is_accepted || one.contains("-L") || one.contains('#'), "a path got through");
        }
    }

    #[test]
    fn an_id_has_one_spelling_and_it_is_a_plain_file_name(name in text(), at in 0..53usize, change in text()) {
        let id = ImageId { kind: Kind::Volume, pool: PoolId::random(), key: Key::of(&name) };
        let mut spelling = id.to_string();
        prop_assert_eq!(ImageId::parse(Kind::Volume, &spelling), Some(id));
        spelling.replace_range(at..=at, &change);
        if let Some(other) = ImageId::parse(Kind::Volume, &spelling) {
            prop_assert!(other.to_string() == spelling && spelling.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-'));
        }
    }

    #[test]
    fn case_and_space_change_nothing(count in 0..1u64 << 20, power in 1..5u32, mask: u32, pad in " {0,2}") {
        let unit = scrambled_case(["", "Ki", "MiB", "Gi", "TiB"][power as usize], mask);
        prop_assert_eq!(format!("{pad}{count}{pad}{unit}{pad}").parse(), Ok(Bytes(count << (10 * power))));
        let [key, value] = ["provisioning", "thin"].map(|word| format!("{pad}{}{pad}", scrambled_case(word, mask)));
        prop_assert_eq!(Parameters::parse(&map(&[(&key, &value)])).unwrap().provisioning, bowline_csi::pool::Provisioning::Thin);
    }

    #[test]
    fn a_mangled_record_is_refused_or_sane(at: prop::sample::Index, cut in 0..20usize, change in text()) {
        let mut stored = super::stored::RECORD.as_bytes().to_vec();
        prop_assert!(Record::from_peer(&stored).is_ok());
        let at = at.index(stored.len() - 2);
        prop_assert!(Record::from_peer(&stored[..at]).is_err());
        stored.splice(at..stored.len().min(at + cut), change.bytes());
        if let Ok(record) = Record::from_peer(&stored) {
            prop_assert!(record.size > 0 && record.size % 4096 == 0 && record.format == 1);
            prop_assert_eq!(Record::from_peer(&record.for_peer()).unwrap(), record);
        }
    }
}

#[test]
fn the_server_answers_any_text_in_any_field_and_touches_nothing_else() {
    let rig = Rig::new();
    let volume = rig.claim("real").size(16 * MIB).up();
    let around = || [names_in(rig.sandbox.root()), names_in(&rig.pool)];
    let before = around();
    let mut runner = TestRunner::new(ProptestConfig {
        failure_persistence: None,
        cases: 150,
        ..ProptestConfig::default()
    });
    let outcome = runner.run(&(text(), text()), |(one, other)| {
        let fake = Volume { id: one.clone(), node_id: other.clone(), ..volume.clone() };
        let claim = rig.claim(&one).size(16 * MIB);
        let outcomes = [
            fake.attach().map(drop),
            fake.unpublish(),
            fake.snapshot(&other).map(drop),
            rig.list_page(1, &one).map(drop),
            rig.capacity(&[("pool", &one)]).map(drop),
            claim.clone().with(&other, &one).try_create().and_then(|made| made.delete()),
            claim
                .clone()
                .with("mkfsOptions", &format!("-L {other}"))
                .try_create()
                .and_then(|made| made.delete()),
            claim.from(&other).try_create().map(drop),
        ];
        for status in outcomes.into_iter().filter_map(Result::err) {
            prop_assert!(
                matches!(status.code(), Code::InvalidArgument | Code::NotFound | Code::Aborted),
                "{status}"
            );
        }
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(around(), before);
    volume.remove();
    rig.assert_nothing_left();
    assert!(
        rig.server.log().lines().all(|line| line.starts_with("20")),
        "some text broke out of its log line"
    );
}

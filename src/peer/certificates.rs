//! Makes the two identities of the peer API. The authority's key is thrown away, so no third can be
//! made.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};

use super::tls::{AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, Role};
use crate::os::{Context, OsError};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const DAYS_VALID: u32 = 3650;

/// One role's files, by name.
pub type Bundle = [(&'static str, String); 3];

/// The controller's bundle and the nodes'.
pub fn issue() -> Result<[Bundle; 2], rcgen::Error> {
    let mut authority = parameters("Bowline CA", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let bundle = |role: Role, usages| {
        let mut leaf = parameters(role.name(), vec![role.name().into()])?;
        let key = KeyPair::generate()?;
        leaf.extended_key_usages = usages;
        leaf.use_authority_key_identifier_extension = true;
        let certificate = leaf.signed_by(&key, &authority)?.pem();
        Ok([
            (AUTHORITY_FILE, authority.pem()),
            (CERTIFICATE_FILE, certificate),
            (KEY_FILE, key.serialize_pem()),
        ])
    };
    bundle(Role::Controller, vec![ClientAuth])
        .and_then(|first| Ok([first, bundle(Role::Node, vec![ServerAuth, ClientAuth])?]))
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    // A node's clock may be behind.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * DAYS_VALID).into();
    Ok(parameters)
}

/// Writes a bundle for its owner's eyes only. It replaces no file.
pub fn write(bundle: &Bundle, folder: &Path) -> Result<(), OsError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .doing(format_args!("create {folder:?}"))?;
    bundle.iter().try_for_each(|(name, text)| {
        let path = folder.join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .doing(format_args!("write {path:?}"))
    })
}

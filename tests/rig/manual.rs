//! The manual's own commands and YAML.

use std::path::{Path, PathBuf};
use std::process::Command;

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")
}

/// The blocks of one language in a page, or in its section if `place` is `page#Heading`.
#[track_caller]
pub fn blocks(place: &str, language: &str) -> Vec<String> {
    let (page, heading) = place.split_once('#').unwrap_or((place, ""));
    let text = std::fs::read_to_string(folder().join(page).with_extension("md")).unwrap();
    let section = if heading.is_empty() {
        Some(&*text)
    } else {
        text.split("\n## ").find(|part| part.starts_with(heading))
    };
    let opening = format!("```{language}\n");
    section
        .unwrap()
        .split(&opening)
        .skip(1)
        .map(|block| block.split("```").next().unwrap().into())
        .collect()
}

/// Runs a script that stops at its first failure, and gives what it printed.
#[track_caller]
pub fn follow(mut bash: Command, script: &str, variables: &[(&str, &str)]) -> String {
    super::run(bash.args(["-euo", "pipefail", "-c", script]).envs(variables.iter().copied()))
}

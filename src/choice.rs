//! Picks a word from a list, forgiving letter case and surrounding space.

#[derive(Debug, thiserror::Error)]
#[error("unknown {what} {given:?}; did you mean {nearest:?}? (known: {known})")]
pub struct UnknownChoice {
    what: &'static str,
    given: String,
    nearest: String,
    known: String,
}

pub fn choose<T: Clone>(
    what: &'static str,
    given: &str,
    choices: &[(&str, T)],
) -> Result<T, UnknownChoice> {
    if let Some((_, value)) =
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(given.trim()))
    {
        return Ok(value.clone());
    }
    let given: String = given.chars().take(64).collect();
    let names = || choices.iter().map(|(name, _)| *name);
    let distance =
        |name: &&str| strsim::osa_distance(&name.to_lowercase(), &given.trim().to_lowercase());
    let nearest = names().min_by_key(distance).unwrap_or_default().to_owned();
    Err(UnknownChoice { what, given, nearest, known: names().collect::<Vec<_>>().join(", ") })
}

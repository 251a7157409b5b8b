//! Sizes as people write and read them.

use std::fmt;
use std::str::FromStr;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A number of bytes. Parses Kubernetes quantities (`10Gi`, `1.5 G`, `512MiB`) in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a size; write a number and a unit, such as 512Mi, 10Gi or 10G")]
    Malformed(String),
    #[error("{0:?} is ambiguous, because Kubernetes reads \"m\" as a thousandth; write M or Mi")]
    Milli(String),
    #[error("{0:?} is too large; the limit is 8Ei")]
    TooLarge(String),
}

impl FromStr for Bytes {
    type Err = QuantityError;

    fn from_str(raw: &str) -> Result<Self, QuantityError> {
        let malformed = || QuantityError::Malformed(raw.into());
        let text = raw.trim();
        let (number, unit) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if unit.trim() == "m" {
            return Err(QuantityError::Milli(raw.into()));
        }
        let scale = scale_of(unit.trim()).ok_or_else(malformed)?;
        if whole.len() + fraction.len() == 0
            || fraction.contains('.')
            || (scale == 1 && !fraction.is_empty())
        {
            return Err(malformed());
        }
        let exact = || {
            let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
            let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
            i64::try_from(digits.checked_mul(scale)?.div_ceil(divisor)).ok()
        };
        exact()
            .map(|bytes| Self(bytes.unsigned_abs()))
            .ok_or_else(|| QuantityError::TooLarge(raw.into()))
    }
}

fn scale_of(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    if unit.is_empty() {
        return Some(1);
    }
    let (letter, base) = unit.strip_suffix('i').map_or((unit, 1000u128), |letter| (letter, 1024));
    let (power, _) =
        (1..).zip(["k", "m", "g", "t", "p", "e"]).find(|(_, known)| *known == letter)?;
    Some(base.pow(power))
}

const UNITS: [(u32, &str); 6] =
    [(60, "EiB"), (50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];

impl Bytes {
    /// In its largest unit, to two places.
    pub fn rounded(self) -> String {
        let (shift, unit) =
            UNITS.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, "B"));
        let places = if self.0.is_multiple_of(1 << shift) { 0 } else { 2 };
        format!("{:.places$} {unit}", self.0 as f64 / (1u64 << shift) as f64)
    }
}

/// Volume sizes stay exact, so that two that differ never read the same.
impl fmt::Display for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS
            .into_iter()
            .find(|(shift, _)| *shift >= 20 && self.0 > 0 && self.0.is_multiple_of(1 << shift))
        {
            Some((shift, unit)) => write!(out, "{} {unit}", self.0 >> shift),
            None => out.write_str(&self.rounded()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_agree() {
        for text in ["10Gi", " 10 gi ", "10GiB", "10240MI", "10737418240", "0.009765625Ti"] {
            assert_eq!(text.parse(), Ok(Bytes(10 * GIB)), "{text}");
        }
        for text in ["10G", "10g", "10 GB", "10000M"] {
            assert_eq!(text.parse(), Ok(Bytes(10_000_000_000)), "{text}");
        }
    }

    #[test]
    fn doubtful_input_is_refused() {
        assert!(matches!("100m".parse::<Bytes>(), Err(QuantityError::Milli(_))));
        assert!(matches!("9Ei".parse::<Bytes>(), Err(QuantityError::TooLarge(_))));
        for text in ["", "Gi", "-1", "1,5Gi", "1.2.3Gi", "1.000", "1Gx", "1i"] {
            assert!(matches!(text.parse::<Bytes>(), Err(QuantityError::Malformed(_))), "{text}");
        }
    }

    #[test]
    fn sizes_read_well() {
        let texts = [5, 2 * GIB, 1537 * MIB, 1_500_000].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(texts, ["5 B", "2 GiB", "1537 MiB", "1.43 MiB"]);
    }
}

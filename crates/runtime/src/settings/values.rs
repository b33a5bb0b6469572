//! Reading values as people type them.

use std::time::Duration;

use super::{PEER_TIMEOUT_SECONDS, RECEIVE_BUDGET, Transports};

/// Without surrounding spaces, or the quotes that a file of variables can leave in.
pub(super) fn bare(text: &str) -> &str {
    let text = text.trim();
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.map_or(text, str::trim)
}

pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value);
    chosen.ok_or_else(|| {
        format!("expected one of {}", choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", "))
    })
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "y" | "yes" | "on" | "true" | "enable" | "enabled" => Ok(true),
        "0" | "n" | "no" | "off" | "false" | "disable" | "disabled" => Ok(false),
        _ => Err("expected 1 or 0, yes or no, on or off, true or false".into()),
    }
}

pub(super) fn transports(text: &str) -> Result<Transports, String> {
    const EXPECTED: &str = "expected a list out of shm, tcp, verbs, bridge";
    let mut chosen = Transports::default();
    for name in text.split(|c: char| c.is_whitespace() || ",;:+".contains(c)) {
        match name.to_ascii_lowercase().as_str() {
            "" => {}
            "all" => chosen = Transports::ALL,
            "shm" => chosen.shm = true,
            "tcp" => chosen.tcp = true,
            "verbs" => chosen.verbs = true,
            "bridge" => chosen.bridge = true,
            _ => return Err(format!("unknown transport \"{name}\"; {EXPECTED}")),
        }
    }
    if chosen == Transports::default() { Err(EXPECTED.into()) } else { Ok(chosen) }
}

/// A decimal number, and in lower case the unit after it. A comma is refused: 1,500 has two readings.
fn quantity(text: &str) -> Option<(f64, String)> {
    let number = text.trim_end().trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text[number.len()..].trim_end().to_ascii_lowercase();
    Some((number.trim().replace('_', "").parse().ok().filter(|number| *number >= 0.0)?, unit))
}

/// A time such as `90`, `90s` or `1.5 min`, from a second to a day.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = quantity(text).and_then(|(number, unit)| match unit.as_str() {
        "ms" | "msec" => Some(number / 1000.0),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(number),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(number * 60.0),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(number * 3600.0),
        "d" | "day" | "days" => Some(number * 86_400.0),
        _ => None,
    });
    seconds
        .filter(|seconds| PEER_TIMEOUT_SECONDS.contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a time from a second to a day, such as 90, 90s, 1.5min or 2h".into())
}

/// A size such as `512`, `4K`, `64 MiB` or `1.5gb`. Every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let (number, unit) = quantity(text)?;
    let shift = match unit.as_str() {
        "" | "b" | "byte" | "bytes" if number.fract() == 0.0 => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return None,
    };
    let bytes = number * (1u64 << shift) as f64;
    (bytes < usize::MAX as f64).then_some(bytes as usize)
}

pub(super) fn budget(text: &str) -> Result<usize, String> {
    parse_bytes(text)
        .filter(|bytes| RECEIVE_BUDGET.contains(bytes))
        .ok_or_else(|| "expected a size from 16K to 512G, such as 64M or 1.5G".into())
}

/// In decimal, or in hexadecimal after `0x`.
pub(super) fn number(text: &str, most: u16) -> Result<u16, String> {
    let text = text.to_ascii_lowercase();
    let parsed =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u16::from_str_radix(digits, 16));
    parsed.ok().filter(|number| *number <= most).ok_or_else(|| format!("expected a number from 0 to {most}"))
}

/// Sites write these in hexadecimal, so `8001` without its `0x` has two readings.
pub(super) fn partition(text: &str) -> Result<u16, String> {
    let is_plain = text.len() == 1 || text.to_ascii_lowercase().starts_with("0x");
    let key = number(text, u16::MAX).ok().filter(|key| is_plain && key << 1 != 0);
    key.ok_or_else(|| "expected a partition's key in hexadecimal after 0x, such as 0x8001 or 0x7fff".into())
}

/// A number as libfabric reads it, with `strtol`: in C's notation, up to the first other character.
pub fn parse_like_strtol(text: &str) -> i64 {
    let text = text.trim().to_ascii_lowercase();
    let (sign, digits) =
        text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(&text)), |digits| (-1, digits));
    let (radix, digits) = match digits.strip_prefix("0x") {
        Some(digits) => (16, digits),
        None => (if digits.starts_with('0') { 8 } else { 10 }, digits),
    };
    let values = digits.chars().map_while(|digit| digit.to_digit(radix));
    sign * values.fold(0i64, |sum, value| sum.saturating_mul(radix.into()).saturating_add(value.into()))
}

/// An IP address, with or without a port.
pub(super) fn advertised(text: &str) -> Result<std::net::SocketAddr, String> {
    let text = text.replace(char::is_whitespace, "");
    let bare = || text.trim_matches(['[', ']']).parse().map(|ip| std::net::SocketAddr::new(ip, 0));
    match text.parse().or_else(|_| bare()) {
        Ok(address) if !address.ip().is_unspecified() && !address.ip().is_multicast() => {
            Ok((address.ip().to_canonical(), address.port()).into())
        }
        _ => Err("is not an IP address that peers could dial, such as 192.0.2.7 or 192.0.2.7:7000".into()),
    }
}

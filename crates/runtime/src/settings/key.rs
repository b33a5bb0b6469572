//! The job key's file.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use super::KEY_LEN;
use crate::JobKey;

pub(super) fn read(path: &str) -> Result<JobKey, String> {
    let describe = |error: std::io::Error| format!("cannot be read: {error}");
    let metadata = std::fs::metadata(path).map_err(describe)?;
    if !metadata.is_file() {
        return Err("is not a regular file".into());
    }
    if metadata.permissions().mode() & 0o037 != 0 {
        return Err(
            "anybody can read it, or others can change it; run chmod 600 on it, or 640 for its group".into(),
        );
    }
    let (least, most) = KEY_LEN.into_inner();
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map_err(describe)?;
    file.take(most as u64 + 1).read_to_end(&mut bytes).map_err(describe)?;
    let whole = bytes.len() <= most;
    let secret = as_text(&bytes).map_or(bytes, |text| as_written(&text).into_bytes());
    if !whole || !KEY_LEN.contains(&secret.len()) {
        return Err(format!("a key has {least} to {most} bytes; make one with `ripstop key`"));
    }
    Ok(JobKey::new(&secret))
}

/// `None` for a binary key, every byte of which counts.
fn as_text(bytes: &[u8]) -> Option<String> {
    let text = match bytes.as_chunks() {
        // Random bytes can pass for UTF-16, but not for ASCII in it.
        ([mark @ ([0xff, 0xfe] | [0xfe, 0xff]), units @ ..], []) => {
            let unit = if mark[0] == 0xff { u16::from_le_bytes } else { u16::from_be_bytes };
            let units: Vec<u16> = units.iter().copied().map(unit).collect();
            String::from_utf16(&units).ok().filter(|text| text.is_ascii())?
        }
        _ => str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').into(),
    };
    text.chars().all(|c| c.is_whitespace() || !c.is_control()).then_some(text)
}

/// Undoes what an editor or another system does to text: other line ends, blank lines, and spaces
/// around lines.
fn as_written(text: &str) -> String {
    let lines: Vec<&str> = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).collect();
    let secret = lines.join("\n");
    // The line end is part of a key from `ripstop key`, even if it has been lost. A phrase may have none,
    // and so equal an `auth_key`.
    let generated = secret.len() == 64 && secret.bytes().all(|digit| digit.is_ascii_hexdigit());
    let ends_its_line = text[text.trim_end().len()..].contains(['\r', '\n']);
    if generated || ends_its_line { secret + "\n" } else { secret }
}

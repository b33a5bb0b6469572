//! `ripstop key`.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;

/// Writes 256 random bits, as text, to a new file that only its owner can read.
pub fn create(path: &Path) -> anyhow::Result<()> {
    let key: String = ripstop_runtime::random::<32>().iter().map(|byte| format!("{byte:02x}")).collect();
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| writeln!(file, "{key}"))
        .with_context(|| format!("cannot make {}", path.display()))
}

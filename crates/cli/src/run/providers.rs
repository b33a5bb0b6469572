//! Which providers the library lists under a value of `FI_PROVIDER`.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use ripstop_driver::Library;

/// The library reads the environment of its process, so it is asked in another. `None` if that fails.
pub fn listed(filter: &str) -> Option<Vec<String>> {
    let mut query = Command::new(env::current_exe().ok()?);
    query.arg("providers").arg(crate::library::path().ok()?).env_clear().env("FI_PROVIDER", filter);
    let output = query.stderr(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect())
}

/// The other process.
pub fn print(library: &Path) -> anyhow::Result<()> {
    for offer in Library::open(library)?.offers(&[]).unwrap_or_default() {
        writeln!(io::stdout(), "{}", offer.provider)?;
    }
    Ok(())
}

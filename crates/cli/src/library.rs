//! The library that this executable carries, and the file that it is put in.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, iter};

use anyhow::bail;

const CONTENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libfabric.so"));

/// The absolute path of `libfabric.so.1`, which is written first if it is missing or stale.
pub fn path() -> anyhow::Result<PathBuf> {
    path_of("libfabric.so.1")
}

/// The same file under the name that another libfabric looks for in `FI_PROVIDER_PATH`.
pub fn provider_path() -> anyhow::Result<PathBuf> {
    path_of("libripstop-fi.so")
}

fn path_of(name: &str) -> anyhow::Result<PathBuf> {
    if let Some(path) = packaged(name) {
        return Ok(path);
    }
    let mut problems = Vec::new();
    for (root, directory) in places() {
        match install(&root, &root.join(directory), name) {
            Ok(path) => return Ok(path),
            Err(error) => problems.push(format!("{}: {error}", root.display())),
        }
    }
    bail!("found nowhere to put {name} ({}); set XDG_CACHE_HOME to a writable directory", problems.join("; "))
}

/// A package puts it in `lib/ripstop` beside the executable's `bin`, so that nothing need be written.
fn packaged(name: &str) -> Option<PathBuf> {
    let exe = env::current_exe().ok()?;
    let prefix = exe.parent()?.parent()?;
    let paths = ["lib", "lib64"].map(|lib| prefix.join(lib).join("ripstop").join(name));
    paths
        .into_iter()
        .find(|path| is_ours(path) && path.parent().is_some_and(|root| check(root, path).is_ok()))
}

fn is_ours(path: &Path) -> bool {
    fs::read(path).is_ok_and(|present| present == CONTENT)
}

/// Directories of ours, best first, each with the library's directory within it.
fn places() -> impl Iterator<Item = (PathBuf, &'static str)> {
    const VERSIONED: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("LIBRARY_HASH"));
    // In cargo's build directory one file follows each rebuild, instead of copies piling up in a cache.
    let beside = env::current_exe().ok().map(|exe| exe.with_file_name("lib"));
    let beside = beside.filter(|lib| lib.with_file_name(".fingerprint").is_dir());
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME")
        .or_else(|| Some(absolute("HOME").filter(|home| home.is_dir())?.join(".cache")));
    let private = format!("ripstop-{}", rustix::process::geteuid().as_raw());
    let temporary =
        absolute("TMPDIR").into_iter().chain(iter::once("/tmp".into())).map(move |root| root.join(&private));
    let shared = cache.map(|cache| cache.join("ripstop")).into_iter().chain(temporary);
    beside.map(|root| (root, "")).into_iter().chain(shared.map(|root| (root, VERSIONED)))
}

/// Whether a library at `path`, within `root`, can be preloaded and trusted.
fn check(root: &Path, path: &Path) -> io::Result<()> {
    if path.to_str().is_none_or(|text| text.contains([' ', ':'])) {
        return Err(io::Error::other("LD_PRELOAD cannot name a path with a space or a colon"));
    }
    // Whoever can replace the file can run code as us. The command's own owner can do that anyway.
    let (metadata, exe) = (fs::symlink_metadata(root)?, env::current_exe().and_then(fs::metadata));
    let trusted = metadata.uid() == rustix::process::geteuid().as_raw()
        || exe.is_ok_and(|exe| exe.uid() == metadata.uid());
    if !trusted || (metadata.is_dir() && metadata.mode() & 0o002 != 0) {
        return Err(io::Error::other("another user could change it"));
    }
    if rustix::fs::statvfs(root)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("its file system is mounted noexec"));
    }
    Ok(())
}

fn install(root: &Path, directory: &Path, name: &str) -> io::Result<PathBuf> {
    let path = directory.join(name);
    let create = |directory| DirBuilder::new().recursive(true).mode(0o755).create(directory);
    create(root)?;
    check(root, &path)?;
    if !is_ours(&path) {
        // Moved into place, so that ranks which start together each see a whole file.
        create(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(CONTENT)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        // The first rank's file stays: on NFS, replacing it would fault the ranks that have mapped it.
        if let Err(refused) = file.persist_noclobber(&path)
            && !is_ours(&path)
        {
            refused.file.persist(&path)?;
        }
    }
    Ok(path)
}

//! What the files beside a launcher tell of its MPI.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
    Intel,
}

pub struct Installation {
    pub family: Family,
    prefix: PathBuf,
}

impl Installation {
    /// That of a launcher, or of the daemon that starts its ranks.
    pub fn of(launcher: &Path) -> Option<Self> {
        let real = launcher.canonicalize().ok()?;
        let (name, directory) = (real.file_name()?.to_str()?, real.parent()?);
        let beside = |tool| directory.join(tool).exists();
        // Debian has several MPIs in one directory, so the launcher's own name counts first.
        let family = match () {
            () if name.contains("rte") || name.contains("openmpi") => Family::OpenMpi,
            () if beside("hydra_bstrap_proxy") => Family::Intel,
            () if name.contains("hydra") || name.contains("mpich") => Family::Mpich,
            () if beside("ompi_info") => Family::OpenMpi,
            () if beside("hydra_pmi_proxy") => Family::Mpich,
            () => return None,
        };
        Some(Installation { family, prefix: directory.parent()?.into() })
    }

    fn library_directories(&self) -> [PathBuf; 4] {
        let debian = format!("lib/{}-linux-gnu", env::consts::ARCH);
        ["lib", "lib64", "lib/release", &debian].map(|directory| self.prefix.join(directory))
    }

    /// The MPI library itself.
    pub fn library(&self) -> Option<PathBuf> {
        let names: &[&str] = match self.family {
            Family::OpenMpi => &["libmpi.so.40"],
            Family::Mpich => &["libmpich.so.12", "libmpi.so.12"],
            Family::Intel => &["libmpi.so.12"],
        };
        let mut candidates = names.iter().flat_map(|name| self.library_directories().map(|it| it.join(name)));
        candidates.find_map(|path| path.canonicalize().ok())
    }

    /// Whether it was clearly built without libfabric, or with a copy of its own that we cannot replace.
    pub fn lacks_libfabric(&self) -> bool {
        let plug_ins = ["openmpi/mca_mtl_ofi.so", "openmpi/lib/openmpi3/mca_mtl_ofi.so"];
        let has_plug_in = |directory: &PathBuf| plug_ins.iter().any(|it| directory.join(it).exists());
        let loads_it_later = match self.family {
            Family::OpenMpi => self.library_directories().iter().any(has_plug_in),
            Family::Mpich => false,
            Family::Intel => true,
        };
        let needs = |library| Command::new("ldd").arg(library).env_remove("LD_PRELOAD").output().ok();
        let lacks = |needs: &str| needs.contains("libc.so") && !needs.contains("libfabric.so");
        !loads_it_later
            && self.library().and_then(needs).is_some_and(|it| lacks(&String::from_utf8_lossy(&it.stdout)))
    }

    /// The parameters that Open MPI's administrator has set.
    pub fn site_file(&self) -> PathBuf {
        let usual = match self.prefix == Path::new("/usr") {
            true => "/etc/openmpi".into(),
            false => self.prefix.join("etc"),
        };
        env::var_os("OPAL_SYSCONFDIR").map_or(usual, PathBuf::from).join("openmpi-mca-params.conf")
    }

    /// Where Open MPI keeps the sets of parameters that `--tune` can name.
    pub fn parameter_sets(&self) -> PathBuf {
        self.prefix.join("share/openmpi/amca-param-sets")
    }
}

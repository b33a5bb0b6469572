//! Finding the launcher, and trading addresses through it.

use std::env;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{pmi, pmix};
use crate::{Address, Error, Result};

/// What launchers call the number of ranks. Slurm's is set in a step, and not in a batch script.
const SIZES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Publishes our address, waits for all ranks to do the same, and returns theirs in order.
pub(super) fn exchange(own: Address) -> Result<Vec<Address>> {
    static USED: AtomicBool = AtomicBool::new(false);
    let is_set = |name| env::var_os(name).is_some();
    let (protocol, exchange): (_, fn(&str) -> _) = match () {
        // Of nested launchers the innermost is ours, and only its PMI socket would have reached us.
        () if is_set("PMIX_NAMESPACE") && !pmi::has_socket() => ("PMIx", pmix::exchange),
        () if is_set("PMI_FD") => ("PMI", pmi::exchange),
        () => return alone(own),
    };
    if USED.swap(true, Relaxed) {
        return Err(Error::Invalid("a process can join its launcher's job only once"));
    }
    let failed =
        |problem: String| Error::setup(format_args!("cannot join the job through {protocol}: {problem}"));
    let parse = |text: &String| text.parse().map_err(|_| failed(format!("\"{text}\" is not an address")));
    exchange(&own.to_string()).map_err(failed)?.iter().map(parse).collect()
}

/// Many jobs of one, each believing that it is all there is, would be worse than an error.
fn alone(own: Address) -> Result<Vec<Address>> {
    let is_many = |name: &&str| env::var(name).is_ok_and(|size| size != "1");
    match SIZES.into_iter().find(is_many).or(env::var_os("PMI_PORT").map(|_| "PMI_PORT")) {
        None => Ok(vec![own]),
        Some(name) => Err(Error::setup(format_args!(
            "{name} is set, but the launcher gave neither PMI_FD nor PMIx; under srun, add --mpi=pmix or --mpi=pmi2"
        ))),
    }
}

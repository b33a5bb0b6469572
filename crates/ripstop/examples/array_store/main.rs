//! A striped array store. Servers form a group, and clients write and read blocks by bulk transfer.
//!
//! It holds its data **in memory only**, with no copies: a server that dies takes its blocks along.

mod client;
mod drill;
mod protocol;
mod server;

use clap::Parser;

/// A striped array store that holds its data in memory only
#[derive(Parser)]
enum Command {
    /// Hold blocks in memory, printing this server's address and then each view of the group
    Server(server::Options),
    /// Write one array and read it back, as IOR's easy case does
    Client(client::Options),
    /// Run servers and clients on loopback, kill some in mid-run, and check what is left
    Drill(drill::Options),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Server(options) => ripstop::block_on(server::run(options)),
        Command::Client(options) => ripstop::block_on(client::run(options)),
        Command::Drill(options) => drill::run(options),
    }
}

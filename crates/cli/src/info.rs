//! `ripstop info`.

use std::io::{self, Write};

use ripstop_driver::Library;
use ripstop_runtime::settings::VARIABLES;

use crate::table::{self, row};

/// Lists what the library itself answers to `fi_getinfo`, and then the settings.
pub fn print() -> anyhow::Result<()> {
    crate::checked_settings()?;
    let path = crate::library::path()?;
    let offers = Library::open(&path)?.offers()?;
    writeln!(io::stdout(), "ripstop {}\nlibrary: {}\n", env!("CARGO_PKG_VERSION"), path.display())?;

    let mut rows = vec![row(["PROVIDER", "ENDPOINT", "DOMAIN", "ADDRESS"])];
    rows.extend(offers.iter().map(|offer| {
        let address = offer.address.split_once("://").map_or("", |(_, rest)| rest.trim_end_matches(":0"));
        row([&offer.provider, &offer.endpoint_type, &offer.domain, address])
    }));
    table::print(&rows, usize::MAX)?;
    writeln!(io::stdout(), "\ncapabilities: {}\n", offers.first().map_or("", |offer| &offer.capabilities))?;

    let mut rows = vec![row(["SETTING", "VALUE", "FROM"])];
    rows.extend(VARIABLES.iter().map(|variable| match variable.value() {
        Some(value) => row([variable.name, &value, "environment"]),
        None => row([variable.name, variable.default, "default"]),
    }));
    Ok(table::print(&rows, usize::MAX)?)
}

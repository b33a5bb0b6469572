//! `ripstop info`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use ripstop_driver::{Hint, Library, Offer};
use ripstop_runtime::Settings;
use ripstop_runtime::settings::{VARIABLES, Variable};
use serde::Serialize;

use crate::table::{self, row};

#[derive(clap::Args)]
pub struct Options {
    /// Hints for fi_getinfo, such as caps=FI_TAGGED,FI_HMEM or ep_attr.type=FI_EP_MSG. If nothing is offered, the one at fault is named
    #[arg(value_name = "FIELD=VALUE")]
    hints: Vec<Hint>,
    /// Print it all as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info {
    version: &'static str,
    library: PathBuf,
    offers: Vec<Offer>,
    /// Why there are none.
    refusal: Option<String>,
    settings: Vec<Setting>,
    /// What `ripstop run` gives to MPIs.
    mpi_variables: Vec<Setting>,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    from: &'static str,
}

/// Lists what the library itself answers to `fi_getinfo`, and then the settings.
pub fn print(options: &Options) -> Result<()> {
    let settings = crate::checked_settings()?;
    let path = crate::library::path()?;
    let library = Library::open(&path)?;
    let (offers, refusal) = match library.overhear(|| library.offers(&options.hints))? {
        (Ok(offers), _) => (offers, None),
        (Err(error), mut reasons) => (Vec::new(), reasons.pop().or_else(|| Some(error.to_string()))),
    };
    let mpi_variables = crate::run::mpi_variables().into_iter().map(|it| Setting {
        name: it.name,
        value: it.value,
        from: if it.is_users { "environment" } else { "ripstop run" },
    });
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        library: path,
        offers,
        refusal,
        settings: VARIABLES.iter().map(|variable| setting(variable, &settings)).collect(),
        mpi_variables: mpi_variables.collect(),
    };
    match (options.json, &info.refusal) {
        (true, _) => crate::print_json(&info)?,
        (false, None) => print_text(&info, options.hints.is_empty())?,
        (false, Some(_)) => {}
    }
    let Some(refusal) = info.refusal else { return Ok(()) };
    bail!(refusal)
}

/// A default that depends on the host is given as it comes out here.
fn setting(variable: &Variable, settings: &Settings) -> Setting {
    let name = variable.name;
    if let Some(value) = variable.value() {
        let forwarded = crate::run::forwarded(name).is_some_and(|it| it == *value);
        return Setting {
            name,
            value,
            from: if forwarded { "environment, by ripstop run" } else { "environment" },
        };
    }
    let interface = ripstop_runtime::interfaces::usable(settings).into_iter().flatten().next();
    let port = interface.as_ref().and_then(|interface| settings.verbs_port(interface.address));
    let found = match name {
        "FI_TCP_IFACE" => interface.map(|interface| interface.name),
        "RIPSTOP_VERBS_DEVICE" => {
            Some(port.map_or("none".into(), |it| format!("{}:{}:{}", it.device, it.number, it.gid_index)))
        }
        "RIPSTOP_TRANSPORTS" => {
            let carrier = settings.bridge().map(|_| ",bridge").or(port.map(|_| ",verbs"));
            Some(format!("shm,tcp{}", carrier.unwrap_or_default()))
        }
        _ => None,
    };
    match found {
        Some(value) => Setting { name, value, from: "default, on this host" },
        None => Setting { name, value: variable.default.into(), from: "default" },
    }
}

fn print_text(info: &Info, with_settings: bool) -> io::Result<()> {
    writeln!(io::stdout(), "ripstop {}\nlibrary: {}\n", info.version, info.library.display())?;
    let mut rows = vec![row(["PROVIDER", "ENDPOINT", "DOMAIN", "ADDRESS"])];
    rows.extend(info.offers.iter().map(|offer| {
        let address = offer.address.split_once("://").map_or("", |(_, rest)| rest.trim_end_matches(":0"));
        row([&offer.provider, &offer.endpoint_type, &offer.domain, address])
    }));
    table::print(&rows, usize::MAX)?;
    writeln!(
        io::stdout(),
        "\ncapabilities: {}",
        info.offers.first().map_or("", |offer| &offer.capabilities)
    )?;
    let lists = [("SETTING", &info.settings), ("FOR AN MPI", &info.mpi_variables)];
    for (title, settings) in lists.into_iter().filter(|_| with_settings) {
        let mut rows = vec![row([title, "VALUE", "FROM"])];
        rows.extend(settings.iter().map(|it| row([it.name, &it.value, it.from])));
        writeln!(io::stdout())?;
        table::print(&rows, usize::MAX)?;
    }
    Ok(())
}

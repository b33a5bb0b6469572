//! The man page and the shell completions, both made from the command's own definition.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use ripstop_runtime::settings::VARIABLES;

/// The generators would also list the subcommands that only the command itself runs.
fn public(command: &Command) -> Command {
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let about = command.get_about().cloned().unwrap_or_default();
    Command::new("ripstop").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(shown)
}

pub fn print_completions(command: &Command, shell: Shell) -> io::Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(command), "ripstop", &mut script);
    io::stdout().write_all(&script)
}

/// One page, with a section for each subcommand.
pub fn print_page(command: &Command) -> io::Result<()> {
    let mut command = public(command).disable_help_subcommand(true).subcommand_required(true);
    command.build();
    let (man, out) = (Man::new(command.clone()), &mut io::stdout());
    man.render_title(out)?;
    man.render_name_section(out)?;
    man.render_synopsis_section(out)?;
    let mut page = Roff::new();
    page.control("SH", ["COMMANDS"]);
    for subcommand in command.get_subcommands_mut() {
        let usage = subcommand.render_usage().to_string();
        page.control("SS", [usage.trim_start_matches("Usage: ")]);
        let about = subcommand.get_long_about().or(subcommand.get_about()).cloned().unwrap_or_default();
        page.text([roman(about.to_string())]);
        for argument in subcommand.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help") {
            let mut help =
                argument.get_long_help().or(argument.get_help()).cloned().unwrap_or_default().to_string();
            if argument.get_action().takes_values() {
                let values: Vec<String> =
                    argument.get_possible_values().iter().map(|it| it.get_name().into()).collect();
                help.extend((!values.is_empty()).then(|| format!(": {}", values.join(", "))));
                help.extend(
                    argument.get_default_values().iter().map(|it| format!(" (default: {})", it.display())),
                );
            }
            page.control("TP", []).text([bold(argument.to_string())]).text([roman(help)]);
        }
    }
    page.control("SH", ["ENVIRONMENT"]);
    for variable in VARIABLES {
        let help = format!("{} (default: {})", variable.help, variable.default);
        page.control("TP", []).text([bold(variable.name)]).text([roman(help)]);
    }
    page.control("SH", ["SEE ALSO"]).text([bold("fabric"), roman("(7), "), bold("mpiexec"), roman("(1)")]);
    page.to_writer(out)
}

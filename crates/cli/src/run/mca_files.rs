//! Open MPI's files of parameters: `mca-params.conf`, and those named by `--tune` and `-am`.

use std::path::Path;

use super::given::{MCA, options};

/// Its settings, under the names of the variables that would make them. A missing file has none.
pub fn read(path: &Path) -> Vec<(String, String)> {
    let bytes = std::fs::read(path).unwrap_or_default();
    without_block_comments(&String::from_utf8_lossy(&bytes)).lines().flat_map(settings).collect()
}

fn without_block_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some(line) = text.split_inclusive('\n').next() {
        if line.trim_start().starts_with("/*") {
            text = text.split_once("*/").map_or("", |(_, rest)| rest);
        } else {
            kept.push_str(line);
            text = &text[line.len()..];
        }
    }
    kept
}

/// A line is `name = value`, or options as on a command line.
fn settings(line: &str) -> Vec<(String, String)> {
    let line = line.trim();
    if line.starts_with('-') {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        return options(&words.map(|word| word.trim_matches(['"', '\''])).collect::<Vec<_>>());
    }
    let setting = line.split_once('=').filter(|_| !line.starts_with(['#', '/']));
    let named = |name: &str| format!("{MCA}{}", name.trim().trim_start_matches(MCA));
    setting.map(|(name, value)| (named(name), value.trim().into())).into_iter().collect()
}

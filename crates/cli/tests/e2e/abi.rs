//! Our types, constants and symbols against libfabric's own. With newer headers in `RIPSTOP_TEST_HEADERS`
//! (the directory that holds `rdma`), what they add is checked too.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use crate::support::{HEADERS, LIBRARY, command, have, run};

const FILES: &[&str] = &[
    "fabric",
    "fi_errno",
    "fi_domain",
    "fi_eq",
    "fi_endpoint",
    "fi_cm",
    "fi_rma",
    "fi_tagged",
    "fi_atomic",
    "fi_collective",
    "fi_trigger",
    "fi_ext",
    "providers/fi_log",
    "providers/fi_prov",
];

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').collect()
}

#[test]
fn layouts_and_constants_are_those_of_the_headers() {
    if !have(&["cc", HEADERS]) {
        return;
    }
    let root = std::env::var("RIPSTOP_TEST_HEADERS").unwrap_or("/usr/include".into());
    let headers: String =
        FILES.iter().map(|file| fs::read_to_string(format!("{root}/rdma/{file}.h")).unwrap()).collect();
    let mut program: String = FILES.iter().map(|file| format!("#include <rdma/{file}.h>\n")).collect();
    let mut assert =
        |condition: String| writeln!(program, "_Static_assert({condition}, \"{condition}\");").unwrap();
    let mut newer = Vec::new();

    let known = words(&headers);
    for (name, value) in ripstop_abi::constants() {
        match known.contains(name) {
            true => assert(format!("(uint64_t){name} == {value}ULL")),
            false => newer.push(name.to_owned()),
        }
    }
    for structure in ripstop_abi::structures() {
        let name = structure.name;
        let body = headers
            .split_once(&format!("struct {name} {{"))
            .map(|(_, rest)| rest.split("\n};").next().unwrap());
        let mut size = structure.size;
        for &(field, offset, len) in structure.fields {
            let field = field.trim_start_matches("r#");
            if body.is_none_or(|body| words(body).contains(field)) {
                assert(format!("offsetof(struct {name}, {field}) == {offset}"));
                assert(format!("sizeof(((struct {name} *)0)->{field}) == {len}"));
            } else {
                size = size.min(offset.next_multiple_of(8));
                newer.push(format!("{name}.{field}"));
            }
        }
        assert(format!("sizeof(struct {name}) == {size}"));
    }
    assert!(newer.len() < 70, "too much is missing from the headers for them to be libfabric's: {newer:?}");

    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("layouts.c");
    fs::write(&file, program).unwrap();
    run(command("cc").args(["-fsyntax-only", "-w", "-I", &root]).arg(file)).success();
}

#[test]
fn the_layouts_of_verbs_are_those_of_its_header() {
    if !have(&["cc", "/usr/include/infiniband/verbs.h"]) {
        return;
    }
    let mut conditions: Vec<String> =
        ripstop_abi::verbs::constants().map(|(name, value)| format!("{name} == {value}")).collect();
    for ripstop_abi::Structure { name, size, fields } in ripstop_abi::verbs::structures() {
        for (field, offset, len) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
            conditions.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            conditions.push(format!("sizeof(((struct {name} *)0)->{field}) == {len}"));
        }
        let whole = fields.iter().all(|(field, ..)| *field != "_rest");
        conditions.extend(whole.then(|| format!("sizeof(struct {name}) == {size}")));
    }
    use ripstop_abi::verbs::verbs_context;
    for (field, offset) in [
        ("advise_mr", std::mem::offset_of!(verbs_context, advise_mr)),
        ("query_device_ex", std::mem::offset_of!(verbs_context, query_device_ex)),
        ("sz", std::mem::offset_of!(verbs_context, sz)),
    ] {
        let before = size_of::<verbs_context>() - offset;
        conditions.push(format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field}) == {before}"
        ));
    }
    let asserts: String = conditions.iter().map(|it| format!("_Static_assert({it}, \"{it}\");\n")).collect();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("layouts.c");
    fs::write(&file, format!("#include <infiniband/verbs.h>\n{asserts}")).unwrap();
    run(command("cc").args(["-fsyntax-only", "-w"]).arg(file)).success();
}

fn exports(library: &Path) -> BTreeSet<String> {
    let listing = run(command("nm").args(["-D", "--defined-only"]).arg(library)).success().stdout;
    listing
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .filter(|name| !name.starts_with("FABRIC_"))
        .map(String::from)
        .collect()
}

#[test]
fn the_exports_are_those_of_libfabric_2_7() {
    let stock = crate::mpi::stock();
    if !have(&["nm", "readelf", stock.to_str().unwrap()]) {
        return;
    }
    // Stock is 2.6, to which 2.7 adds a version of each call that takes an `fi_info`.
    let mut expected = exports(&stock);
    expected.extend(["fi_getinfo", "fi_dupinfo", "fi_freeinfo"].map(|call| format!("{call}@FABRIC_1.10")));
    expected.insert("fi_prov_ini@@FABRIC_1.0".into());
    assert_eq!(exports(&LIBRARY), expected);
    let dynamic = run(command("readelf").arg("-d").arg(&*LIBRARY)).success().stdout;
    assert!(dynamic.contains("soname: [libfabric.so.1]") && dynamic.contains("NODELETE"), "{dynamic}");
}

//! Listing our environment variables, and those that a caller defines for itself.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use ripstop_abi::*;
use ripstop_runtime::Global;
use ripstop_runtime::settings::{VARIABLES, parse_like_strtol};

use crate::call::{Error, Result, complain, int, invalid, non_null, text, write};
use crate::diagnostics::variadic::Arguments;
use crate::info::alloc::{allocate, copy_string};

#[derive(Clone)]
struct Parameter {
    variable: String,
    kind: u32,
    help: String,
}

static DEFINED: Global<Vec<Parameter>> = Global::new(Vec::new());

/// `FI_<PROVIDER>_<NAME>`.
unsafe fn variable(provider: *const fi_provider, name: *const c_char) -> Result<String> {
    // SAFETY: the provider is null or valid, and the names are null or C strings.
    let (provider, name) =
        unsafe { (provider.as_ref().and_then(|provider| text(provider.name)), text(name)) };
    let name = name.filter(|name| !name.is_empty()).ok_or_else(|| invalid("a parameter needs a name"))?;
    let prefix = provider.map(|provider| format!("{provider}_")).unwrap_or_default();
    Ok(format!("FI_{prefix}{name}").to_ascii_uppercase())
}

/// `fi_param_define(provider, name, type, help, ...)`.
pub unsafe extern "C" fn fi_param_define(arguments: &Arguments) -> c_int {
    int(|| {
        let [provider, name, kind] = arguments.named();
        // SAFETY: `fi_param_define`'s prototype gives the arguments these types.
        let (variable, help) = unsafe { (variable(provider as _, name as _)?, arguments.format(3)) };
        if help.is_empty() || kind as u32 > FI_PARAM_SIZE_T {
            return Err(invalid("a parameter needs a known type and a help text"));
        }
        let mut defined = DEFINED.lock();
        defined.retain(|parameter| parameter.variable != variable);
        defined.push(Parameter { variable, kind: kind as u32, help });
        Ok(())
    })
}

pub unsafe extern "C" fn fi_param_get(provider: *const fi_provider, name: *const c_char, out: Out) -> c_int {
    // SAFETY: `name` is null or a C string, and `out` has the type that the parameter was defined with.
    int(|| unsafe {
        let variable = variable(provider, name)?;
        let kind =
            DEFINED.lock().iter().find(|parameter| parameter.variable == variable).map(|found| found.kind);
        let kind = kind.ok_or(Error(FI_ENOENT))?;
        let raw = libc::getenv(CString::new(&*variable).or(Err(Error(FI_EINVAL)))?.as_ptr());
        let value = text(raw).ok_or(Error(FI_ENODATA))?.trim().to_ascii_lowercase();
        let bad = || complain(FI_EINVAL, format_args!("{variable}={value}: not a value of its type"));
        match (kind, value.as_str()) {
            (FI_PARAM_STRING, _) => write(out.cast(), raw),
            (FI_PARAM_BOOL, "1" | "yes" | "true" | "on") => write::<c_int>(out.cast(), 1),
            (FI_PARAM_BOOL, "0" | "no" | "false" | "off") => write::<c_int>(out.cast(), 0),
            // These wrap as libfabric's do, so that -1 is the largest size.
            (FI_PARAM_INT, _) => write(out.cast(), parse_like_strtol(&value) as c_int),
            (FI_PARAM_SIZE_T, _) => write(out.cast(), parse_like_strtol(&value) as usize),
            _ => Err(bad()),
        }
    })
}

pub unsafe extern "C" fn fi_getparams(out: *mut *mut fi_param, count: *mut c_int) -> c_int {
    int(|| {
        let (out, count) = (non_null(out)?, non_null(count)?);
        let own = VARIABLES.iter().map(|variable| Parameter {
            variable: variable.name.into(),
            kind: FI_PARAM_STRING,
            help: format!("{} (default: {})", variable.help, variable.default),
        });
        let all: Vec<Parameter> = own.chain(DEFINED.lock().clone()).collect();
        let listed = all.iter().map(|parameter| fi_param {
            name: copy_string(&parameter.variable),
            r#type: parameter.kind,
            help_string: copy_string(&parameter.help),
            value: std::env::var(&parameter.variable).map_or(ptr::null(), |value| copy_string(&value)),
        });
        let end = fi_param { name: ptr::null(), r#type: 0, help_string: ptr::null(), value: ptr::null() };
        // SAFETY: each is null or a place for the result.
        unsafe {
            write(out, allocate(&listed.chain([end]).collect::<Vec<_>>()))?;
            write(count, all.len() as c_int)
        }
    })
}

pub unsafe extern "C" fn fi_freeparams(list: *mut fi_param) {
    // SAFETY: the list is null or from `fi_getparams`, which ends it with a null name.
    unsafe {
        let mut next = list;
        while let Some(parameter) = next.as_ref().filter(|parameter| !parameter.name.is_null()) {
            for string in [parameter.name, parameter.help_string, parameter.value] {
                libc::free(string.cast_mut().cast());
            }
            next = next.add(1);
        }
        libc::free(list.cast());
    }
}

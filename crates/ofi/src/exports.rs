//! The library's symbols, each in every version that libfabric 2.7 has, and a provider's entry point.
//!
//! rustc cannot version a symbol, so each is a stub in assembly that jumps to the Rust function.

mod stubs;
mod unwind;

use self::stubs::{export, jump};
use crate::diagnostics::logging;
use crate::diagnostics::params;
use crate::diagnostics::sink;
use crate::diagnostics::strerror;
use crate::diagnostics::tostr;
use crate::diagnostics::variadic::variadic_stub;
use crate::objects::fabric;
use crate::{info, plugin};

/// The calls that take an `fi_info`, whose size depends on the version that the caller linked to.
macro_rules! export_info_calls {
    ($($at:literal $node:literal $layout:literal),*) => {$(
        export! { jump:
            fi_getinfo $at $node => info::fi_getinfo::<$layout>;
            fi_dupinfo $at $node => info::alloc::fi_dupinfo::<$layout>;
            fi_freeinfo $at $node => info::alloc::fi_freeinfo::<$layout>;
        }
    )*};
}

// A program that is linked to this library gets 1.9, so that it runs on libfabric 2.5 too. 1.10 adds only fields for devices.
export_info_calls!(
    "@" "1.0" 0, "@" "1.1" 1, "@" "1.2" 2, "@" "1.3" 3, "@" "1.7" 7, "@" "1.8" 8, "@@" "1.9" 9, "@" "1.10" 10
);

export! { jump:
    fi_fabric "@" "1.0" => fabric::fi_fabric_1_0;
    fi_fabric "@@" "1.1" => fabric::fi_fabric;
    fi_fabric2 "@@" "1.8" => fabric::fi_fabric2;
    fi_version "@@" "1.0" => fi_version;
    fi_strerror "@@" "1.0" => strerror::fi_strerror;
    fi_tostr "@@" "1.0" => tostr::fi_tostr;
    fi_tostr_r "@@" "1.4" => tostr::fi_tostr_r;
    fi_open "@@" "1.5" => sink::fi_open;
    fi_prov_ini "@@" "1.0" => plugin::provider;
    fi_log_enabled "@@" "1.0" => logging::fi_log_enabled;
    fi_log_ready "@@" "1.6" => logging::fi_log_ready;
    fi_param_get "@@" "1.0" => params::fi_param_get;
    fi_getparams "@@" "1.0" => params::fi_getparams;
    fi_freeparams "@@" "1.0" => params::fi_freeparams;
}

export! { variadic_stub:
    fi_log "@@" "1.0" => logging::fi_log;
    fi_param_define "@@" "1.0" => params::fi_param_define;
}

extern "C" fn fi_version() -> u32 {
    info::API_VERSION
}

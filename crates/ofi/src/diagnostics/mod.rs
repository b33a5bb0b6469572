//! The log, the list of parameters, and the texts of errors and structures.

pub mod logging;
pub mod params;
pub mod sink;
pub mod strerror;
pub mod tostr;
pub mod variadic;

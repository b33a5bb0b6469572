//! `libfabric.so.1`: each call checks its arguments, converts them, calls the runtime and maps the result.
//!
//! # Safety
//! This crate is the fence around C. Every `unsafe extern "C"` function has one precondition: its caller
//! keeps the rules of libfabric's man pages. Objects are open, pointers are null or valid for what the page says,
//! and lent buffers stay valid until their operations end.

#![allow(unsafe_code, clippy::too_many_arguments)]

mod address;
mod call;
mod calls;
mod completion;
mod diagnostics;
mod endpoint;
mod exports;
mod guarded;
mod heap;
mod info;
mod objects;
mod plugin;
mod triggers;

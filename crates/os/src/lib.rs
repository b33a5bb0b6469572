//! What the library asks of Linux, with no knowledge of links or frames.

#[allow(unsafe_code)]
pub mod inspection;
#[allow(unsafe_code)]
pub mod interfaces;
pub mod poller;
#[allow(unsafe_code)]
pub mod process;
#[allow(unsafe_code)]
pub mod sys;

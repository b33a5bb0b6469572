//! Services, which are port numbers or the names that the system has for them.

use std::ffi::CString;
use std::{mem, ptr};

/// An empty service is the port 0, as it is to `getaddrinfo`.
pub fn parse_port(service: &str) -> Result<u16, String> {
    let trimmed = service.trim();
    let port = match trimmed.parse() {
        Ok(number) => Some(number),
        Err(_) if trimmed.is_empty() => Some(0),
        Err(_) => is_name(trimmed).then(|| look_up(trimmed)).flatten(),
    };
    port.ok_or_else(|| format!("the service \"{service}\" is neither a port number nor the name of one"))
}

/// The resolver would take a number that is too large for its low bits.
pub fn is_name(service: &str) -> bool {
    service.chars().any(char::is_alphabetic)
}

fn look_up(name: &str) -> Option<u16> {
    let (name, mut found) = (CString::new(name).ok()?, ptr::null_mut());
    // SAFETY: zeros are valid hints. On success the list is ours to free, and its addresses are of the family asked for.
    unsafe {
        let hints =
            libc::addrinfo { ai_family: libc::AF_INET, ai_socktype: libc::SOCK_STREAM, ..mem::zeroed() };
        (libc::getaddrinfo(ptr::null(), name.as_ptr(), &hints, &mut found) == 0).then(|| {
            let port = (*(*found).ai_addr.cast::<libc::sockaddr_in>()).sin_port;
            libc::freeaddrinfo(found);
            u16::from_be(port)
        })
    }
}

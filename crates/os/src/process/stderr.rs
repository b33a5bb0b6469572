//! Writing to standard error. The standard library's lock for it could be found held after a fork or in a
//! signal handler, and a closed pipe or a full file would raise a signal that kills the program.

use std::io::{self, Cursor, Write};
use std::{fmt, mem, ptr};

use super::threads::with_blocked;

/// The most that [`print_short_line`] prints.
const LINE_MAX: usize = 320;

/// Writes `bytes` in one call where it can, so that the lines of several processes do not mix.
pub fn write_stderr(mut bytes: &[u8]) {
    // Not every signal, since the write may wait long for a reader.
    with_blocked(&set_of(&[libc::SIGPIPE, libc::SIGXFSZ]), || {
        while !bytes.is_empty() {
            // SAFETY: the slice is readable, and a descriptor that is not open only gives an error.
            let written = unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
            match (written, io::Error::last_os_error().raw_os_error()) {
                (1.., _) => bytes = &bytes[written as usize..],
                (-1, Some(libc::EPIPE)) => return discard_signal(libc::SIGPIPE),
                (-1, Some(libc::EFBIG)) => return discard_signal(libc::SIGXFSZ),
                (-1, Some(libc::EINTR)) => {}
                _ => return,
            }
        }
    });
}

fn set_of(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: zeros are an empty set, and the numbers are those of signals.
    unsafe {
        let mut set = mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn discard_signal(signal: libc::c_int) {
    // SAFETY: zeros are a timeout of no time, and the place for details may be null.
    unsafe { libc::sigtimedwait(&set_of(&[signal]), ptr::null_mut(), &mem::zeroed()) };
}

/// Prints a line to standard error without allocating, as the exit handler must.
pub fn print_short_line(text: fmt::Arguments<'_>) {
    let mut line = Cursor::new([0; LINE_MAX]);
    let _ = writeln!(line, "{text}");
    write_stderr(&line.get_ref()[..line.position() as usize]);
}

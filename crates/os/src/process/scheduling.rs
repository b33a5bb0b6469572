//! What the scheduler says of a thread.

use std::time::Duration;
use std::{fs, io};

use crate::sys;

/// The processor time of one of our threads, if it is running or waiting for a core.
pub fn time_if_runnable(thread: u32) -> Option<Duration> {
    let fields = stat_fields(&format!("/proc/self/task/{thread}")).ok()?;
    fields.starts_with('R').then(|| sys::thread_time(thread))?
}

/// A thread's `stat` from its state on. Its name comes before that, and may hold anything.
pub(super) fn stat_fields(directory: &str) -> io::Result<String> {
    let stat = fs::read(format!("{directory}/stat"))?;
    Ok(String::from_utf8_lossy(&stat).rsplit(')').next().unwrap_or_default().trim_start().into())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::thread;

    use super::*;
    use crate::process::peer::thread_id;

    #[test]
    fn only_a_runnable_thread_has_a_time() {
        let ((tell, told), (release, released)) = (channel(), channel::<()>());
        let sleeper = thread::spawn(move || {
            tell.send(thread_id()).unwrap();
            released.recv()
        });
        let (id, start) = (told.recv().unwrap(), time_if_runnable(thread_id()).unwrap());
        let sleeps = |_| {
            thread::sleep(Duration::from_millis(1));
            time_if_runnable(id).is_none()
        };
        assert!((0..10_000).any(sleeps));
        assert!(time_if_runnable(thread_id()).unwrap() > start);
        drop((release, sleeper));
    }
}

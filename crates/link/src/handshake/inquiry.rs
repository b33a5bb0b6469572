//! Asking the holder of an address whether a dial in its name is its own. It answers anybody, and gives nothing away.

use super::greeting::{Bytes, CONFIRMATION, Greeting, INQUIRY, NOTICE};
use super::refusal::Refusal;
use super::terms::{Identity, Introduction, Terms};

/// The question about a hello.
pub(crate) fn ask(me: Identity, Introduction { identity, terms }: &Introduction) -> Bytes {
    let question = Terms { link: terms.link, to: terms.to, context: identity.context, ..Terms::default() };
    Greeting::new(INQUIRY, me, &question).to_bytes()
}

/// Who asks, and about which link, if that is what a greeting does.
pub(crate) fn question(bytes: &[u8]) -> Option<Introduction> {
    Greeting::parse(bytes).ok().filter(|greeting| greeting.head.step == INQUIRY)?.introduction().ok()
}

pub(crate) fn answer(me: Identity, is_ours: bool) -> Bytes {
    match is_ours {
        true => Greeting::new(CONFIRMATION, me, &Terms::default()).to_bytes(),
        false => Refusal::Unknown.to_bytes(me),
    }
}

/// Whether an answer says yes.
pub(crate) fn confirmation(bytes: &[u8]) -> Result<(), Refusal> {
    (Greeting::parse(bytes)?.step()? == CONFIRMATION).then_some(()).ok_or(Refusal::Stranger)
}

/// Tells a dialer that the question has reached its address, and has not been answered.
pub(crate) fn notice(me: Identity) -> Bytes {
    Greeting::new(NOTICE, me, &Terms::default()).to_bytes()
}

pub(crate) fn is_notice(bytes: &[u8]) -> bool {
    Greeting::parse(bytes).is_ok_and(|greeting| greeting.head.step == NOTICE)
}

//! The fence around memory that is not a `Vec`: pages that the library allocates, mapped files, other libraries'
//! memory, and the regions of local peers.
//!
//! [`Pages`] lie in a memory file. While they are exposed, their endpoint lists them in its [`Directory`]. A peer on the
//! same host opens both through `/proc`, maps them as an [`Import`], and so needs nothing of the owner. It looks at the
//! listing before and after each access, to learn of a revocation or of the owner's death.
//!
//! A peer can stop between those two looks. So the owner does not wait for it, and instead moves its own view to fresh pages.

mod area;
mod directory;
mod import;
mod mapping;
mod pages;

pub(crate) use self::directory::Directory;
pub(crate) use self::import::{Import, Owner};
pub use self::mapping::{Mapping, MappingMut};
pub use self::pages::Pages;

//! An endpoint of several contexts. Each is an [`Endpoint`] with links of its own, and all have one name.

use std::io::ErrorKind;
use std::net::SocketAddr;

use ripstop_engine::{Cause, Engine, PeerAddress, PeerId, Reporter};

use crate::interfaces::scope;
use crate::{BindError, Endpoint};

impl<R: Reporter> Endpoint<R> {
    /// Before it has any link: makes an unconnected endpoint context 0 of `count`, and gives the others.
    pub fn open_contexts(&mut self, count: usize, reporter: impl Fn() -> R) -> Result<Vec<Self>, BindError> {
        let (address, secret) = (self.address(), self.secret());
        let others = match u16::try_from(count) {
            Ok(..=1) => Ok(Vec::new()),
            Ok(count) => self.network.divide(count, secret),
            Err(_) => Err(ErrorKind::InvalidInput.into()),
        };
        let others = others.map_err(|source| BindError { address, source })?;
        Ok(others.into_iter().map(|network| Endpoint::new(network, reporter())).collect())
    }

    /// [`Endpoint::hold_peer`], for one of a peer's contexts.
    pub fn hold_context(&mut self, mut address: SocketAddr, context: u16) -> PeerId {
        address.set_ip(address.ip().to_canonical());
        self.engine.hold_peer(PeerAddress { socket: scope::of_peer(address, self.local_address()), context })
    }

    /// See [`Engine::abort_transmits`].
    pub fn abort_transmits(&mut self) {
        self.end_early(Engine::abort_transmits);
        self.after_receive(());
    }

    /// See [`Engine::abort_all_receives`].
    pub fn abort_receives(&mut self) {
        self.end_early(|engine| engine.abort_all_receives(Cause::Cancelled));
        self.after_receive(());
    }
}

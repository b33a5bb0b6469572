//! Making several networks of one address, for the contexts of an endpoint.

use std::io::{self, ErrorKind};

use ripstop_link::Role;

use super::shared_port::PortShare;
use super::{Binding, Network, local};
use crate::NameSecret;

impl Network {
    /// Before it has any link: makes this context 0 of `count`, and gives the others.
    pub(crate) fn divide(&mut self, count: u16, secret: Option<NameSecret>) -> io::Result<Vec<Network>> {
        let listeners = self.listening.listeners.as_mut().ok_or(ErrorKind::AddrNotAvailable)?;
        let binding = Binding { secret, ..self.listening.binding.expect("it has listeners") };
        let mut others = Vec::new();
        for context in 1..count {
            let mut settings = self.paths.settings.clone();
            let mut segment = local::open_segment(&mut settings)?;
            segment.iter_mut().zip(&self.paths.segment).for_each(|(own, first)| own.share_budget_of(first));
            let place = (listeners.for_context(context, &settings)?, binding, context);
            others.push(Network::new(place, Role::Unconnected, settings, segment)?);
        }
        if listeners.tcp_listens {
            let sockets = std::mem::take(&mut listeners.tcp);
            sockets.iter().for_each(|socket| self.paths.poller.forget(socket));
            let shares = PortShare::divide(sockets, self.paths.me, count.into())?;
            let networks = std::iter::once(self).chain(&mut others);
            networks.zip(shares).try_for_each(|(network, share)| network.take_share(share))?;
        }
        Ok(others)
    }
}

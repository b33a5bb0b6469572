//! Opening an endpoint's carriers, and choosing one for each of its networks.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use ripstop_engine::Registrar;
use ripstop_os::poller::Interest;
use ripstop_transport::packet::PacketDevice;
use ripstop_transport::verbs;

use super::paths::Paths;
use super::sockets::Token;
use crate::Settings;

/// What registers regions with the device that endpoints at `address` will use, if they will use verbs.
pub fn open_registrar(address: IpAddr, settings: &Settings) -> Option<Arc<dyn Registrar>> {
    let uses_verbs = settings.transports.verbs && settings.bridge().is_none();
    let port = uses_verbs.then(|| verbs::choose(address, settings.verbs_device.as_ref()))?;
    // An endpoint says why when it finds the same.
    port.and_then(|port| verbs::open_registrar(&port)).ok()
}

impl Paths {
    /// Fails if there is no carrier. `NotFound` means that none was to be expected.
    pub(super) fn open_device(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.packets.tried, true) {
            return self.packets.devices.first().map(drop).ok_or(ErrorKind::NotFound.into());
        }
        let (address, work) = (self.networks.address.ip(), self.summary.work.clone());
        match self.settings.bridge() {
            Some((provider, library)) => {
                PacketDevice::bridge(library, provider, address, work).map(|device| self.add_device(device))
            }
            None if self.settings.transports.verbs => self.open_port(address).map(drop),
            None => Err(ErrorKind::NotFound.into()),
        }
        .inspect_err(|_| self.packets.tried = self.check_descriptors().is_ok())
    }

    /// Returns the index of the device for one of our addresses.
    fn open_port(&mut self, address: IpAddr) -> io::Result<usize> {
        let port = verbs::choose(address, self.settings.verbs_device.as_ref())?;
        if let Some(index) = self.packets.ports.iter().position(|open| *open == port) {
            return Ok(index);
        }
        let (index, hca) =
            (self.packets.ports.len(), verbs::Ibv::open(port.clone(), self.settings.verbs_quality)?);
        self.add_device(PacketDevice::verbs(index, hca, verbs::Sizes::default(), self.summary.work.clone())?);
        self.packets.ports.push(port);
        Ok(index)
    }

    fn add_device(&mut self, device: PacketDevice) {
        // The kernel limits how many chains of pollers may lead to one file, and a vendor's may share one.
        let watch = |descriptor| self.poller.watch(descriptor, Token::Carrier.into(), Interest::Read).is_ok();
        self.packets.must_poll |=
            device.descriptors().is_empty() || !device.descriptors().into_iter().all(watch);
        self.packets.devices.push(device);
    }

    /// The index of the device for a path that has this address of ours. Each of the endpoint's networks has its own
    /// port, if there is one, so a link that changes its network changes its adapter.
    pub(super) fn device_for(&mut self, address: Option<IpAddr>) -> usize {
        let is_another =
            |address: &IpAddr| self.networks.others.iter().any(|other| other.address == *address);
        let Some(address) = address.filter(is_another).filter(|_| !self.packets.ports.is_empty()) else {
            return 0;
        };
        let index = self.packets.chosen.get(&address).copied().unwrap_or_else(|| {
            let opened = self.open_port(address);
            opened
                .inspect_err(|error| log::warn!("{address} has no adapter of its own: {error}"))
                .unwrap_or(0)
        });
        *self.packets.chosen.entry(address).or_insert(index)
    }

    /// Fails if so few descriptors are free that a device might seem to be absent, or broken.
    pub(super) fn check_descriptors(&self) -> io::Result<()> {
        const ENOUGH: usize = 8;
        let spares = (0..ENOUGH).map(|_| self.poller.as_fd().try_clone_to_owned());
        spares.collect::<io::Result<Vec<_>>>().map(drop)
    }
}

//! The ports that a server listens on, and the names by which it tells others to reach them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket};

use super::config::ServerConfig;
use crate::exec::hardware;
use crate::net::folder::Folder;
use crate::net::token::Token;
use crate::server::cluster::StartHttp;
use crate::web;

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// A free port, once chosen, is kept, so that tokens stay good across restarts.
pub fn listen(wanted: Option<SocketAddr>, previous: Option<&Token>) -> anyhow::Result<TcpListener> {
    let wanted = wanted.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let kept_port = previous.and_then(|token| token.addresses.last()?.rsplit_once(':')?.1.parse().ok());
    if let Some(port) = kept_port.filter(|_| wanted.port() == 0) {
        match bind((wanted.ip(), port).into()) {
            Ok(listener) => return Ok(listener),
            Err(error) => {
                tracing::warn!(port, %error, "cannot keep the port; nodes that joined by token need a new one")
            }
        }
    }
    bind(wanted).with_context(|| format!("cannot listen on {wanted}"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// What tokens list. The last always has the port that is bound.
pub fn addresses(bound: SocketAddr, advertise: Option<&str>) -> Vec<String> {
    let at = |ip: IpAddr| SocketAddr::new(ip, bound.port()).to_string();
    let mut addresses: Vec<String> = Vec::new();
    match advertise.map(|host| (host, host.trim_matches(['[', ']']).parse())) {
        Some((_, Ok(ip))) => addresses.push(at(ip)),
        Some((host, _)) if host.contains(':') => addresses.push(host.into()),
        Some((host, _)) => addresses.push(format!("{host}:{}", bound.port())),
        None if bound.ip().is_unspecified() => {
            addresses.extend(interface_addresses(bound.is_ipv6()).map(at));
            addresses.push(format!("{}:{}", hardware::host_name(), bound.port()));
        }
        None => {}
    }
    addresses.push(at(if bound.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound.ip() }));
    addresses.dedup();
    addresses
}

fn interface_addresses(ipv6_too: bool) -> impl Iterator<Item = IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let addresses = interfaces.filter_map(move |address| {
        let ipv6 =
            address.as_sockaddr_in6().map(|address| address.ip()).filter(|ip| ipv6_too && !ip.is_unicast_link_local());
        ipv6.map(IpAddr::from).or(address.as_sockaddr_in().map(|address| address.ip().into()))
    });
    addresses.filter(|ip| !ip.is_loopback())
}

pub fn http_starter(folder: &Folder, config: &ServerConfig) -> StartHttp {
    let (folder, config) = (folder.clone(), config.clone());
    Arc::new(move |handles| {
        let wanted = config.http.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener =
            bind(wanted).and_then(TcpListener::into_std).with_context(|| format!("cannot serve HTTP on {wanted}"))?;
        let advertised = config.advertise.as_deref().map(|given| match given.trim_matches(['[', ']']) {
            ip if ip.parse::<IpAddr>().is_ok() => ip.to_owned(),
            _ => given.rsplit_once(':').map_or(given, |(host, _)| host).trim_matches(['[', ']']).to_owned(),
        });
        let mut names = Vec::from_iter(advertised.filter(|_| !wanted.ip().is_loopback()));
        if wanted.ip().is_unspecified() {
            names.extend([hardware::host_name(), "localhost".into(), Ipv4Addr::LOCALHOST.to_string()]);
            names.extend(interface_addresses(wanted.is_ipv6()).map(|ip| ip.to_string()));
        } else {
            names.push(wanted.ip().to_string());
        }
        let pem_files = config.http_certificate.clone().zip(config.http_key.clone());
        web::start(handles, listener, web::Settings { folder: folder.clone(), names, pem_files })
    })
}

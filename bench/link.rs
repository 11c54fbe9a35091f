//! A slow link: a proxy on loopback that holds every byte back, in both directions.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// Returns the proxy's port. It lasts as long as the process.
pub fn delayed(port: u16, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let own = listener.local_addr().expect("it is bound").port();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let [from, to] = [from, to].map(|end| end.try_clone().expect("a descriptor"));
                carry(from, to, delay);
            }
        }
    });
    own
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (send, under_way) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = send.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    std::thread::spawn(move || {
        let deliver = |(due, bytes): (Instant, Vec<u8>), mut to: &TcpStream| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        };
        let _ = to.set_nodelay(true).and_then(|()| under_way.iter().try_for_each(|piece| deliver(piece, &to)));
        let _ = to.flush().and_then(|()| to.shutdown(Shutdown::Both));
    });
}

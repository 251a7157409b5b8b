//! A link to a node that can be cut: a relay on loopback.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Link {
    pub address: SocketAddr,
    /// Both ends of each connection, or `None` while the link is cut.
    ends: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Link {
    pub fn to(node: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let node = node.to_owned();
        let link = Self {
            address: listener.local_addr().unwrap(),
            ends: Arc::new(Mutex::new(Some(Vec::new()))),
        };
        let ends = Arc::downgrade(&link.ends);
        std::thread::spawn(move || {
            for (near, ends) in
                listener.incoming().flatten().map_while(|near| Some((near, ends.upgrade()?)))
            {
                if let (Some(ends), Ok(far)) =
                    (&mut *ends.lock().unwrap(), TcpStream::connect(&node))
                {
                    relay(&near, &far);
                    relay(&far, &near);
                    ends.extend([near, far]);
                }
            }
        });
        link
    }

    pub fn cut(&self) {
        self.ends
            .lock()
            .unwrap()
            .take()
            .into_iter()
            .flatten()
            .for_each(|end| _ = end.shutdown(Shutdown::Both));
    }

    pub fn mend(&self) {
        self.ends.lock().unwrap().get_or_insert_default();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cut();
    }
}

fn relay(from: &TcpStream, to: &TcpStream) {
    let mut from = from.try_clone().unwrap();
    let mut to = to.try_clone().unwrap();
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
}

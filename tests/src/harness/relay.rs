//! A TCP relay that a test can break, between two of its own servers.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Wire {
    Sound,
    /// Requests arrive, and their replies never do.
    Deaf,
    /// Connections are reset.
    Cut,
}

#[derive(Clone)]
pub struct Relay {
    pub port: u16,
    wire: watch::Sender<Wire>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (wire, state)) =
            (listener.local_addr().unwrap().port(), watch::channel(Wire::Sound));
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, target, state.clone()));
            }
        });
        Self { port, wire }
    }

    pub fn set(&self, wire: Wire) {
        self.wire.send_replace(wire);
    }

    /// Loses the replies of a moment, then resets every connection.
    pub fn glitch(&self) {
        for wire in [Wire::Deaf, Wire::Cut] {
            self.set(wire);
            std::thread::sleep(Duration::from_millis(30));
        }
        self.set(Wire::Sound);
    }
}

async fn relay(
    mut near: TcpStream,
    target: u16,
    wire: watch::Receiver<Wire>,
) -> std::io::Result<()> {
    let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true)).and(near.set_zero_linger())?;
    let ((mut requests, mut caller), (mut replies, mut server)) = (near.split(), far.split());
    let (mut reply, mut is_deaf, mut watched) = (vec![0; 1 << 16], false, wire.clone());
    let answer = async {
        while let length @ 1.. = replies.read(&mut reply).await? {
            is_deaf |= *wire.borrow() == Wire::Deaf;
            if !is_deaf {
                caller.write_all(&reply[..length]).await?;
            }
        }
        Ok(())
    };
    tokio::select! {
        biased;
        _ = watched.wait_for(|wire| *wire == Wire::Cut) => Ok(()),
        result = tokio::io::copy(&mut requests, &mut server) => result.map(drop),
        result = answer => result,
    }
}

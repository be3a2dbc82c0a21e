//! The connection limit and the idle timeout for connections from a jail.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep};
use tracing::Instrument;

/// Further connections wait in the listener's backlog. uv opens up to 50 at once.
const MAX_CONNECTIONS: usize = 128;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(250);

/// Limits the number of open connections. Clones share the limit.
#[derive(Clone)]
pub(crate) struct ConnectionLimiter {
    permits: Arc<Semaphore>,
    idle_timeout: Duration,
}

impl ConnectionLimiter {
    pub(crate) fn new(idle_timeout: Duration) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            idle_timeout,
        }
    }

    /// Runs `handle` for each connection. Dropping the future closes all of them.
    pub(crate) async fn accept<Handled>(
        &self,
        listener: TcpListener,
        handle: impl Fn(Connection) -> Handled,
    ) where
        Handled: Future<Output = ()> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection from a jail");
                    sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            let permit = self.permits.clone().acquire_owned().await;
            let handled = handle(Connection::new(stream, self.idle_timeout));
            while tasks.try_join_next().is_some() {}
            let task = async move {
                handled.await;
                drop(permit);
            };
            tasks.spawn(task.in_current_span());
        }
    }
}

/// A TCP stream that fails with `TimedOut` after `idle_timeout` without traffic in either
/// direction. One task must poll both directions.
pub(crate) struct Connection {
    stream: TcpStream,
    idle_timeout: Duration,
    deadline: Pin<Box<Sleep>>,
}

impl Connection {
    pub(crate) fn new(stream: TcpStream, idle_timeout: Duration) -> Self {
        // Without `TCP_NODELAY`, a body waits for the delayed ACK of its headers. An error is
        // harmless.
        let _ = stream.set_nodelay(true);
        Self {
            stream,
            idle_timeout,
            deadline: Box::pin(sleep(idle_timeout)),
        }
    }

    fn apply_idle_timeout<T>(
        &mut self,
        context: &mut Context<'_>,
        progress: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if progress.is_ready() {
            self.deadline
                .as_mut()
                .reset(Instant::now() + self.idle_timeout);
            return progress;
        }
        ready!(self.deadline.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let progress = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.apply_idle_timeout(context, progress)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let progress = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.apply_idle_timeout(context, progress)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn idle_connection_times_out() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let (stream, _) = listener.accept().await.unwrap();
        peer.write_all(b"x").await.unwrap();
        stream.readable().await.unwrap();
        let mut connection = Connection::new(stream, Duration::from_millis(20));

        assert_eq!(connection.read_u8().await.unwrap(), b'x');
        assert_eq!(
            connection.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );
        let unread = connection.write_all(&vec![0; 64 << 20]).await;
        assert_eq!(unread.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn connection_over_the_limit_waits_for_a_permit() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let greet_and_wait = |mut connection: Connection| async move {
            connection.write_u8(1).await.unwrap();
            let _ = connection.read_u8().await;
        };
        let connections = ConnectionLimiter::new(Duration::from_secs(600));
        tokio::spawn(async move { connections.accept(listener, greet_and_wait).await });
        let mut served = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            let mut peer = TcpStream::connect(address).await.unwrap();
            peer.read_u8().await.unwrap();
            served.push(peer);
        }

        let mut waiting = TcpStream::connect(address).await.unwrap();
        assert!(
            timeout(Duration::from_millis(50), waiting.read_u8())
                .await
                .is_err()
        );
        served.pop();
        assert_eq!(waiting.read_u8().await.unwrap(), 1);
    }
}

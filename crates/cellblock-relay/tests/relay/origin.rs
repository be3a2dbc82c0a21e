//! A scripted HTTP server on loopback that records its requests.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

/// Starts `serve` on a free loopback port.
pub(crate) async fn start<Served>(
    serve: impl FnOnce(TcpListener) -> Served,
) -> (SocketAddr, JoinHandle<()>)
where
    Served: Future<Output = ()> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (
        listener.local_addr().unwrap(),
        tokio::spawn(serve(listener)),
    )
}

/// Reads the start line and headers of a request or response, or until end of file.
pub(crate) async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte.into());
    }
    head
}

#[derive(Clone)]
struct ScriptedResponse {
    bytes: Vec<u8>,
    /// The second half of the response is sent when this semaphore is closed.
    barrier: Option<Arc<Semaphore>>,
}

#[derive(Default)]
struct Script {
    responses: HashMap<String, ScriptedResponse>,
    requests: Vec<String>,
}

pub(crate) struct Origin {
    pub(crate) address: SocketAddr,
    script: Arc<Mutex<Script>>,
}

impl Origin {
    pub(crate) async fn start() -> Self {
        let script = Arc::new(Mutex::new(Script::default()));
        let shared = script.clone();
        let (address, _) = start(|listener| async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(handle_connection(stream, shared.clone()));
            }
        })
        .await;
        Self { address, script }
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// `head` is a status line without the version, optionally followed by header lines.
    pub(crate) fn set_response(&self, path: &str, head: &str, body: impl AsRef<[u8]>) {
        let body = body.as_ref();
        let head = format!(
            "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let response = ScriptedResponse {
            bytes: [head.as_bytes(), body].concat(),
            barrier: None,
        };
        self.script
            .lock()
            .responses
            .insert(path.to_owned(), response);
    }

    /// Delays the second half of the response for `path` until the returned semaphore is closed.
    pub(crate) fn delay_response(&self, path: &str) -> Arc<Semaphore> {
        let barrier = Arc::new(Semaphore::new(0));
        self.script.lock().responses.get_mut(path).unwrap().barrier = Some(barrier.clone());
        barrier
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.script.lock().requests.clone()
    }

    pub(crate) fn count_requests(&self, path: &str) -> usize {
        self.requests()
            .iter()
            .filter(|request| request.split(' ').nth(1) == Some(path))
            .count()
    }
}

async fn handle_connection(mut stream: TcpStream, script: Arc<Mutex<Script>>) {
    let request = read_head(&mut stream).await;
    let found = script
        .lock()
        .responses
        .get(request.split(' ').nth(1).unwrap_or_default())
        .cloned();
    script.lock().requests.push(request);
    let missing = b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
    let ScriptedResponse { bytes, barrier } = found.unwrap_or(ScriptedResponse {
        bytes: missing.into(),
        barrier: None,
    });
    let (first, second) = bytes.split_at(bytes.len() / 2);
    let _ = stream.write_all(first).await;
    if let Some(barrier) = barrier {
        let _ = barrier.acquire().await;
    }
    let _ = stream.write_all(second).await;
}

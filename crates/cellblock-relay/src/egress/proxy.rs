//! The HTTP proxy: `CONNECT` tunnels, and plain requests with an absolute URL.

use std::io;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, HeaderMap, HeaderValue};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::copy_bidirectional;

use super::dial::Dialer;
use crate::connection::Connection;
use crate::http::{self, HttpError, Request, Response};

/// Hop-by-hop headers, which a proxy must not forward. hyper handles `Transfer-Encoding` itself.
const HOP_BY_HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

struct Tunnel {
    client: OnUpgrade,
    server: Connection,
}

pub(super) async fn serve(dialer: Arc<Dialer>, client: Connection) {
    // The tunnel runs in this task, so that it holds the connection's permit and ends with the
    // listener.
    let tunnel = Mutex::new(None);
    http::serve(client, |request| handle_request(&dialer, request, &tunnel)).await;
    if let Some(Tunnel { client, mut server }) = tunnel.into_inner()
        && let Ok(client) = client.await
        && let Err(error) = copy_bidirectional(&mut TokioIo::new(client), &mut server).await
    {
        tracing::debug!(%error, "a tunnel ended early");
    }
}

async fn handle_request(
    dialer: &Dialer,
    request: Request,
    tunnel: &Mutex<Option<Tunnel>>,
) -> Response {
    let result = if request.method() == Method::CONNECT {
        open_tunnel(dialer, request).await.map(|opened| {
            *tunnel.lock() = Some(opened);
            Response::new(http::build_body(""))
        })
    } else {
        forward_request(dialer, request).await
    };
    result.unwrap_or_else(|error| error.to_response())
}

async fn open_tunnel(dialer: &Dialer, request: Request) -> Result<Tunnel, HttpError> {
    let (Some(host), Some(port)) = (request.uri().host(), request.uri().port_u16()) else {
        return Err(HttpError::new(
            StatusCode::BAD_REQUEST,
            "CONNECT requires a host and a port",
        ));
    };
    let server = dialer.dial(host, port).await?;
    Ok(Tunnel {
        client: upgrade::on(request),
        server,
    })
}

async fn forward_request(dialer: &Dialer, mut request: Request) -> Result<Response, HttpError> {
    let url = request.uri().clone();
    let (host, port) = parse_destination(&url).ok_or_else(|| {
        HttpError::new(
            StatusCode::BAD_REQUEST,
            "this is a proxy: send an http:// URL without credentials, or use CONNECT",
        )
    })?;
    let server = dialer.dial(host, port).await?;

    remove_hop_by_hop_headers(request.headers_mut());
    // Overwrite the client's `Host` header with the authority that was checked.
    let authority = url
        .authority()
        .and_then(|authority| HeaderValue::from_str(authority.as_str()).ok());
    if let Some(authority) = authority {
        request.headers_mut().insert(HOST, authority);
    }
    *request.uri_mut() = url
        .path_and_query()
        .cloned()
        .map(Uri::from)
        .unwrap_or_default();

    let failed =
        |error| HttpError::bad_gateway(format_args!("{host}:{port} sent no HTTP response"), &error);
    let (mut sender, connection) = http1::handshake(TokioIo::new(server))
        .await
        .map_err(failed)?;
    // Ends once the response has been read or dropped.
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await.map_err(failed)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Err(HttpError::new(
            StatusCode::BAD_GATEWAY,
            "the server switched protocols: use CONNECT",
        ));
    }
    remove_hop_by_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

fn parse_destination(url: &Uri) -> Option<(&str, u16)> {
    let authority = url
        .authority()
        .filter(|_| url.scheme_str() == Some("http"))?;
    let port = match authority.as_str().strip_prefix(authority.host())? {
        "" => 80,
        port => port.strip_prefix(':')?.parse().ok()?,
    };
    Some((authority.host(), port))
}

fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    let lists: Vec<HeaderValue> = headers.get_all(CONNECTION).iter().cloned().collect();
    let named = lists
        .iter()
        .filter_map(|list| list.to_str().ok())
        .flat_map(|list| list.split(','));
    for name in named.chain(HOP_BY_HOP_HEADERS) {
        headers.remove(name.trim());
    }
}

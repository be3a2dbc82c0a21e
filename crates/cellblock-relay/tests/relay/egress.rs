//! The proxy and the forwards. Every address named here is one of the test's own listeners.

use std::net::SocketAddr;

use cellblock_relay::Egress;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::origin::{Origin, read_head, start};

fn build_egress(rule: impl ToString, loopback_listed: bool) -> Egress {
    let private = Vec::from_iter(loopback_listed.then(|| "127.0.0.1/32".parse().unwrap()));
    Egress::new(vec![rule.to_string().parse().unwrap()], private)
}

async fn start_proxy(egress: Egress) -> SocketAddr {
    start(|listener| egress.serve_proxy(listener)).await.0
}

async fn start_echo_server() -> SocketAddr {
    let serve = |listener: tokio::net::TcpListener| async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }
    };
    start(serve).await.0
}

/// Sends a request line and headers, and reads the response's headers.
async fn send_request(proxy: SocketAddr, line: &str, headers: &str) -> (String, TcpStream) {
    let mut stream = TcpStream::connect(proxy).await.unwrap();
    stream
        .write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n").as_bytes())
        .await
        .unwrap();
    (read_head(&mut stream).await, stream)
}

/// Sends `text`, shuts down the write half, and returns everything received.
async fn exchange(mut stream: TcpStream, text: &str) -> String {
    let mut response = String::new();
    // A refused connection may be reset at any of these steps.
    let _ = stream.write_all(text.as_bytes()).await;
    let _ = stream.shutdown().await;
    let _ = stream.read_to_string(&mut response).await;
    response
}

#[tokio::test]
async fn a_tunnel_carries_bytes_and_ends_with_its_listener() {
    let server = start_echo_server().await;
    let (proxy, serving) = start(|listener| build_egress(server, true).serve_proxy(listener)).await;

    let (head, tunnel) = send_request(proxy, &format!("CONNECT {server}"), "").await;
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    assert_eq!(exchange(tunnel, "hello").await, "hello");

    let (_, mut tunnel) = send_request(proxy, &format!("CONNECT {server}"), "").await;
    tunnel.write_u8(1).await.unwrap();
    assert_eq!(tunnel.read_u8().await.unwrap(), 1);
    serving.abort();
    assert!(tunnel.read_u8().await.is_err());
}

#[tokio::test]
async fn plain_request_goes_to_the_checked_host() {
    let site = Origin::start().await;
    site.set_response("/data?year=2024", "200 OK\r\nx-kept: yes", "rows");
    let proxy = start_proxy(build_egress(site.address, true)).await;

    let headers = "host: other.test\r\nproxy-authorization: x\r\nconnection: x-hop\r\nx-hop: 1\r\naccept: text/csv\r\n";
    let (head, mut stream) = send_request(
        proxy,
        &format!("GET {}", site.url("/data?year=2024")),
        headers,
    )
    .await;
    assert!(
        head.starts_with("HTTP/1.1 200") && head.contains("x-kept: yes"),
        "{head}"
    );
    let mut body = [0; 4];
    stream.read_exact(&mut body).await.unwrap();
    assert_eq!(&body, b"rows");
    let expected = format!(
        "GET /data?year=2024 HTTP/1.1\r\nhost: {}\r\naccept: text/csv\r\n\r\n",
        site.address
    );
    assert_eq!(site.requests(), [expected]);

    send_request(proxy, &format!("GET {}", site.url("?bare")), "").await;
    assert_eq!(site.count_requests("/?bare"), 1, "{:?}", site.requests());
}

#[tokio::test]
async fn each_request_on_a_connection_is_checked() {
    let (listed, unlisted) = (Origin::start().await, Origin::start().await);
    listed.set_response("/", "200 OK", "");
    let proxy = start_proxy(build_egress(listed.address, true)).await;

    let (head, mut stream) = send_request(proxy, &format!("GET {}", listed.url("/")), "").await;
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    stream
        .write_all(format!("GET {} HTTP/1.1\r\n\r\n", unlisted.url("/")).as_bytes())
        .await
        .unwrap();
    let rejection = format!(
        "HTTP/1.1 403 {} is not in this session's allow_hosts",
        unlisted.address
    );
    assert!(read_head(&mut stream).await.starts_with(&rejection));
    assert!(
        send_request(proxy, &format!("CONNECT {}", unlisted.address), "")
            .await
            .0
            .starts_with(&rejection)
    );
    assert!(unlisted.requests().is_empty());
}

#[tokio::test]
async fn loopback_is_rejected_in_every_notation_unless_allowed() {
    let site = Origin::start().await;
    site.set_response("/", "200 OK", "");
    let rule = format!("*:{}", site.address.port());
    let (closed, open) = (
        start_proxy(build_egress(&rule, false)).await,
        start_proxy(build_egress(&rule, true)).await,
    );

    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        let target = format!("{host}:{}", site.address.port());
        for line in [format!("CONNECT {target}"), format!("GET http://{target}/")] {
            let (head, _) = send_request(closed, &line, "").await;
            assert!(
                head.starts_with("HTTP/1.1 403") && head.contains("loopback"),
                "{line}: {head}"
            );
            let (head, _) = send_request(open, &line, "").await;
            assert!(head.starts_with("HTTP/1.1 200"), "{line}: {head}");
        }
    }
    assert_eq!(site.count_requests("/"), 3);
}

#[tokio::test]
async fn non_proxy_request_is_rejected() {
    let site = Origin::start().await;
    site.set_response("/", "200 OK", "");
    let (address, proxy) = (
        site.address,
        start_proxy(build_egress(site.address, true)).await,
    );
    for line in [
        "GET /".to_owned(),
        format!("GET https://{address}/"),
        format!("GET http://user@{address}/"),
    ] {
        let (head, _) = send_request(proxy, &line, &format!("host: {address}\r\n")).await;
        assert!(
            head.starts_with("HTTP/1.1 400 this is a proxy"),
            "{line}: {head}"
        );
    }
    for (padding, status) in [(60_000, "200"), (65_536, "431")] {
        let (head, _) = send_request(
            proxy,
            &format!("GET http://{address}/"),
            &format!("x: {}\r\n", "x".repeat(padding)),
        )
        .await;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{head}");
    }
    assert_eq!(site.requests().len(), 1);
}

#[tokio::test]
async fn a_forward_carries_plain_tcp_to_a_permitted_address_only() {
    let rule = format!("localhost:{}", start_echo_server().await.port());
    for (loopback_listed, expected) in [(true, "hello"), (false, "")] {
        let egress = build_egress(&rule, loopback_listed);
        let forward = egress.plan_forwards().remove(0);
        let (inside, _) = start(|listener| egress.serve_forward(forward, listener)).await;
        assert_eq!(
            exchange(TcpStream::connect(inside).await.unwrap(), "hello").await,
            expected
        );
    }
}

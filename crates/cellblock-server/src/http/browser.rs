//! CORS, and the `Origin` and `Host` checks for requests from browsers.
//!
//! The `Origin` check prevents cross-site requests. The `Host` check prevents DNS rebinding, in
//! which another site resolves its own name to this server and so becomes same-origin.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, UPGRADE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method};
use axum::middleware::map_request_with_state;
use cellblock_manager::ErrorKind::Forbidden;
use cellblock_manager::{Manager, Result};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

use super::{ApiResult, ServerConfig, find_valid_token, get_header};

/// Suffixes that cannot be registered in the public DNS.
const PRIVATE_DOMAINS: [&str; 5] = [".localhost", ".local", ".internal", ".svc", ".home.arpa"];
const PROXY_HEADERS: [&str; 4] = [
    "forwarded",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
];
const PREFLIGHT_MAX_AGE: Duration = Duration::from_secs(600);

pub(crate) fn guard_browsers(
    mut router: Router<Manager>,
    manager: &Manager,
    config: ServerConfig,
) -> Router<Manager> {
    let config = Arc::new(config);
    if !config.allowed_origins.is_empty() {
        let config = config.clone();
        let allowed = AllowOrigin::predicate(move |origin, _| {
            origin
                .to_str()
                .is_ok_and(|origin| is_allowed_origin(&config, origin))
        });
        let cors = CorsLayer::new()
            .allow_origin(allowed)
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any)
            .max_age(PREFLIGHT_MAX_AGE);
        router = router.layer(cors);
    }
    router.layer(map_request_with_state(
        (manager.clone(), config),
        check_request,
    ))
}

async fn check_request(
    State((manager, config)): State<(Manager, Arc<ServerConfig>)>,
    request: Request,
) -> ApiResult<Request> {
    check_host(&manager, &config, &request)?;
    check_origin(&config, &request)?;
    Ok(request)
}

fn check_host(manager: &Manager, config: &ServerConfig, request: &Request) -> Result<()> {
    // Browsers always send `Host`, so a request without it is not from a browser.
    let Some(host) = request.headers().get(HOST) else {
        return Ok(());
    };
    let host = String::from_utf8_lossy(host.as_bytes());
    // `/health` is exempt: probes have no token, and the response reveals nothing private.
    if is_allowed_host(config, &host)
        || request.uri().path() == "/health"
        || is_proxied_client(manager, request)
    {
        return Ok(());
    }
    let message = format!("the Host {host:.260} is not allowed");
    Err(Forbidden
        .with_message(message)
        .with_hint("add the name to allowed_hosts in the server's configuration"))
}

fn is_allowed_host(config: &ServerConfig, host: &str) -> bool {
    let Some(name) = parse_hostname(host) else {
        return false;
    };
    let is_allowed = |allowed: &String| match allowed.strip_prefix('*') {
        Some(domain) => {
            domain.is_empty()
                || domain.starts_with('.') && name.ends_with(&domain.to_ascii_lowercase())
        }
        None => parse_hostname(allowed).as_ref() == Some(&name),
    };
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || !name.contains('.')
        || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain))
        || config.allowed_hosts.iter().any(is_allowed)
}

fn parse_hostname(host: &str) -> Option<String> {
    let authority: Authority = host.parse().ok()?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

/// Whether the request has a proxy header and a valid token. A rebinding page could forge the
/// header, but has no token.
fn is_proxied_client(manager: &Manager, request: &Request) -> bool {
    let headers = request.headers();
    PROXY_HEADERS.iter().any(|name| headers.contains_key(*name))
        && find_valid_token(manager, headers, request.uri()).is_some()
}

fn check_origin(config: &ServerConfig, request: &Request) -> Result<()> {
    let headers = request.headers();
    // Without CORS headers, a page cannot read a `GET` response. Websockets are not subject to
    // CORS.
    let is_plain_read =
        matches!(*request.method(), Method::GET | Method::HEAD) && !headers.contains_key(UPGRADE);
    let Some(origin) = headers.get(ORIGIN).filter(|_| !is_plain_read) else {
        return Ok(());
    };
    let origin = String::from_utf8_lossy(origin.as_bytes());
    if is_allowed_origin(config, &origin) || is_same_origin(config, headers, &origin) {
        return Ok(());
    }
    let message = format!("pages from {origin:.260} may not call this server");
    Err(Forbidden
        .with_message(message)
        .with_hint("add the origin to allowed_origins in the server's configuration"))
}

fn is_allowed_origin(config: &ServerConfig, origin: &str) -> bool {
    let mut allowed = config.allowed_origins.iter();
    allowed.any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin))
}

/// The scheme is not compared, because a proxy may terminate TLS. A cross-origin page cannot set
/// `X-Forwarded-Host`: that requires a preflight request, which is rejected.
fn is_same_origin(config: &ServerConfig, headers: &HeaderMap, origin: &str) -> bool {
    let Some((_, authority)) = origin.split_once("://") else {
        return false;
    };
    let request_hosts = ["host", "x-forwarded-host"]
        .into_iter()
        .filter_map(|name| get_header(headers, name));
    request_hosts
        .chain(config.allowed_hosts.iter().map(String::as_str))
        .any(|host| host.eq_ignore_ascii_case(authority))
}

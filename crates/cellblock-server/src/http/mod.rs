//! What all APIs share: connections, authentication, routing keys, bodies, errors and transfers.

mod auth;
mod body;
mod browser;
mod config;
mod connections;
mod error;
mod extract;
mod form;
mod headers;
mod observe;
mod pagination;
mod routing;
mod streams;
mod tls;
mod transfer;

pub(crate) use auth::{
    Authenticated, OpenSession, find_valid_token, get_header_token, get_query_token,
};
pub(crate) use body::guard_body;
pub(crate) use browser::guard_browsers;
pub use config::ServerConfig;
pub use connections::serve;
pub(crate) use error::{ApiError, ApiResult, ErrorBody};
pub(crate) use extract::{JsonBody, PathParts, QueryString, parse_json, read_body};
pub(crate) use form::Form;
pub(crate) use headers::{NO_BUFFERING_HEADER, get_content_length, get_header};
pub(crate) use observe::{HttpMetrics, observe_request};
pub(crate) use pagination::{ListItem, ListScope, Order, Paginator, RemoteLists, UnreachableNodes};
pub(crate) use routing::{
    BodyKeys, NameKind, Routes, RoutingKey, RoutingTable, Target, parse_routing_fields,
};
pub(crate) use streams::{
    EventStream, build_gap_event, build_sse_event, to_json_line, wait_for_token_expiry,
};
pub use tls::Tls;
pub(crate) use transfer::{receive_file, send_download};

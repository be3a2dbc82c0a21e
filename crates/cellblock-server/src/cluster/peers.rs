//! The other nodes of the cluster, and requests that go to several of them.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use cellblock_manager::{ErrorKind, Result};
use futures_util::future::{BoxFuture, join_all};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::forward::{ForwardError, ForwardMode, Forwarder};
use crate::http::{ListItem, RemoteLists, Tls, UnreachableNodes};

/// How long `query_all` waits for each node.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUERY_RESPONSE_BYTES: usize = 256 << 20;

pub(super) struct Peers {
    pub(super) local_node: usize,
    /// The address of every node, including this one, by node index.
    addresses: Vec<Uri>,
    forwarder: Forwarder,
}

impl Peers {
    pub(super) fn new(local_node: usize, urls: &[String], tls: Option<&Tls>) -> Result<Self> {
        let build_error =
            |message: String| ErrorKind::Invalid.with_message(format!("http.peers: {message}"));
        if local_node >= urls.len() {
            let count = urls.len();
            return Err(build_error(format!(
                "this server is node {local_node}, but the list has only {count} entries"
            )));
        }
        let parse_url = |url: &String| {
            let uri = url
                .parse::<Uri>()
                .ok()
                .filter(|uri| uri.scheme().is_some() && uri.path() == "/");
            uri.ok_or_else(|| build_error(format!("{url:?} is not of the form http://HOST:PORT")))
        };
        let addresses: Vec<_> = urls.iter().map(parse_url).collect::<Result<_>>()?;
        let is_https = addresses
            .iter()
            .any(|uri| uri.scheme_str() == Some("https"));
        Ok(Self {
            local_node,
            addresses,
            forwarder: Forwarder::new(tls, is_https)?,
        })
    }

    pub(super) fn node_count(&self) -> usize {
        self.addresses.len()
    }

    /// False for this node, and for an index outside the cluster, which gets a local 404.
    pub(super) fn is_remote(&self, node: usize) -> bool {
        node != self.local_node && node < self.node_count()
    }

    /// Starts after `local_node`, so that each full node overflows to a different one.
    fn iter_remote_nodes(&self) -> impl Iterator<Item = usize> + use<> {
        let (local_node, count) = (self.local_node, self.node_count());
        (1..count).map(move |offset| (local_node + offset) % count)
    }

    pub(super) async fn send(
        &self,
        node: usize,
        request: Request,
        mode: ForwardMode,
    ) -> Result<Response, ForwardError> {
        self.forwarder
            .send(node, &self.addresses[node], request, mode)
            .await
    }

    /// Sends the request to every other node, and discards the responses.
    pub(super) async fn broadcast(&self, parts: &Parts, body: &Bytes) {
        let send = |node| self.send(node, build_request(parts, body), ForwardMode::Handle);
        join_all(self.iter_remote_nodes().map(send)).await;
    }

    /// Sends the request to every other node concurrently, and parses each response as JSON.
    pub(super) async fn query_all<T: DeserializeOwned>(
        &self,
        parts: &Parts,
        body: &Bytes,
        mode: ForwardMode,
    ) -> (Vec<(usize, T)>, UnreachableNodes) {
        let query = async |node| {
            let response = self.send(node, build_request(parts, body), mode).await;
            let json = to_bytes(response.ok()?.into_body(), MAX_QUERY_RESPONSE_BYTES).await;
            serde_json::from_slice(&json.ok()?).ok()
        };
        let queries = self
            .iter_remote_nodes()
            .map(|node| timeout(QUERY_TIMEOUT, query(node)));
        let results = join_all(queries).await;
        let (mut values, mut unreachable) = (Vec::new(), UnreachableNodes::default());
        for (node, result) in self.iter_remote_nodes().zip(results) {
            match result {
                Ok(Some(value)) => values.push((node, value)),
                _ => unreachable.0.push(node),
            }
        }
        (values, unreachable)
    }

    /// Tries the other nodes in turn. Returns the first response for which `is_declined` is false.
    pub(super) async fn send_until_accepted(
        &self,
        parts: &Parts,
        body: &Bytes,
        mode: ForwardMode,
        is_declined: fn(StatusCode) -> bool,
    ) -> Option<Response> {
        for node in self.iter_remote_nodes() {
            match self.send(node, build_request(parts, body), mode).await {
                Ok(response) if !is_declined(response.status()) => return Some(response),
                // The node may have executed the request, so trying another could duplicate it.
                Err(error) if error.was_sent => return Some(error.into_response()),
                _ => {}
            }
        }
        None
    }

    /// Returns the node that can verify the URL's signature. The query omits the body, which may
    /// be a large upload that can be streamed only once.
    pub(super) async fn find_signer(&self, parts: &Parts) -> Option<usize> {
        let mut query = parts.clone();
        query.headers.clear();
        for node in self.iter_remote_nodes() {
            let request = build_request(&query, &Bytes::new());
            let response = self.send(node, request, ForwardMode::SignerQuery).await;
            if response.is_ok_and(|response| response.status().is_success()) {
                return Some(node);
            }
        }
        None
    }
}

impl RemoteLists for Peers {
    fn fetch_items<'a>(
        &'a self,
        request: &'a Parts,
    ) -> BoxFuture<'a, (Vec<ListItem>, UnreachableNodes)> {
        Box::pin(async {
            let (lists, unreachable) = self
                .query_all::<Vec<_>>(request, &Bytes::new(), ForwardMode::ListQuery)
                .await;
            let items = lists.into_iter().flat_map(|(_, items)| items);
            (items.collect(), unreachable)
        })
    }
}

pub(super) fn build_request(parts: &Parts, body: &Bytes) -> Request {
    Request::from_parts(parts.clone(), Body::from(body.clone()))
}

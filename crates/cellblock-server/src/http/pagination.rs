//! Builds one page of a list, merging the other nodes' items if the server is in a cluster.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An item with its cursor. Cursors sort by creation time.
pub(crate) type ListItem = (String, Value);

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub(crate) enum Order {
    #[serde(rename = "asc")]
    OldestFirst,
    #[serde(rename = "desc")]
    NewestFirst,
}

/// The nodes that did not respond to a query in time. It sets `Cellblock-Unreachable` if not empty.
#[derive(Default)]
pub(crate) struct UnreachableNodes(pub(crate) Vec<usize>);

impl IntoResponseParts for UnreachableNodes {
    type Error = Response;

    fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, Response> {
        let nodes: Vec<_> = self.0.iter().map(usize::to_string).collect();
        let header = (!nodes.is_empty()).then(|| [("cellblock-unreachable", nodes.join(", "))]);
        header
            .into_response_parts(parts)
            .map_err(IntoResponse::into_response)
    }
}

pub(crate) trait RemoteLists: Send + Sync {
    /// Sends the list `request` to every other node, and returns their items.
    fn fetch_items<'a>(
        &'a self,
        request: &'a Parts,
    ) -> BoxFuture<'a, (Vec<ListItem>, UnreachableNodes)>;
}

/// A request extension that the cluster middleware sets. Without it, a list has only local items.
#[derive(Clone)]
pub(crate) enum ListScope {
    /// A client's request: merge the other nodes' items.
    Cluster(Arc<dyn RemoteLists>),
    /// Another node's request: respond with the local `ListItem`s instead of the API's format.
    PeerQuery,
}

pub(crate) struct Paginator(Option<(ListScope, Box<Parts>)>);

impl<S: Sync> FromRequestParts<S> for Paginator {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let scope = parts.extensions.remove::<ListScope>();
        Ok(Self(scope.map(|scope| (scope, Box::new(parts.clone())))))
    }
}

impl Paginator {
    /// `local_items` are this node's items from the start of the page, sorted by `order`, with
    /// their cursors. `build_response` receives the page, and the next cursor if there are more.
    pub(crate) async fn respond_with_page<T: Serialize, R: IntoResponse>(
        self,
        local_items: impl IntoIterator<Item = (String, T)>,
        (order, limit): (Order, usize),
        build_response: impl FnOnce(Vec<Value>, Option<String>) -> R,
    ) -> Response {
        let serialize = |(cursor, item)| {
            (
                cursor,
                serde_json::to_value(item).expect("an item serializes to JSON"),
            )
        };
        let local_items = local_items.into_iter().take(limit.saturating_add(1));
        let mut items: Vec<_> = local_items.map(serialize).collect();
        let unreachable = match self.0 {
            None => UnreachableNodes::default(),
            Some((ListScope::PeerQuery, _)) => return Json(items).into_response(),
            Some((ListScope::Cluster(remote), request)) => {
                let (remote_items, unreachable) = remote.fetch_items(&request).await;
                items.extend(remote_items);
                sort_items(&mut items, order);
                unreachable
            }
        };
        let next = (items.len() > limit).then(|| items[limit - 1].0.clone());
        let page = items.into_iter().take(limit).map(|(_, item)| item);
        (unreachable, build_response(page.collect(), next)).into_response()
    }

    /// As `respond_with_page`, for a list that is not paginated.
    pub(crate) async fn respond_with_all<T: Serialize, R: IntoResponse>(
        self,
        local_items: impl IntoIterator<Item = (String, T)>,
        build_response: impl FnOnce(Vec<Value>) -> R,
    ) -> Response {
        let unlimited = (Order::OldestFirst, usize::MAX);
        self.respond_with_page(local_items, unlimited, |items, _| build_response(items))
            .await
    }
}

fn sort_items(items: &mut [ListItem], order: Order) {
    items.sort_by(|first, second| first.0.cmp(&second.0));
    if order == Order::NewestFirst {
        items.reverse();
    }
}

//! The web page. It is a client of the native API, with a few additional routes.

mod assets;
mod sign_in;

use crate::http::{Routes, RoutingKey};
use axum::routing::{get, post};

pub use self::sign_in::create_sign_in_link;

pub(crate) fn routes() -> Routes {
    let sign_in =
        Routes::keyed_by(RoutingKey::Credential).route("/page/sign-in", post(sign_in::redeem_code));
    Routes::keyed_by(RoutingKey::Token)
        .route("/", get(assets::serve_page))
        .route("/page/{name}", get(assets::serve_asset))
        .route("/page/frame", get(assets::serve_frame))
        .route("/page/plotly.js", get(assets::serve_plotly))
        .route("/page/rights", get(sign_in::get_rights))
        .merge(sign_in)
}

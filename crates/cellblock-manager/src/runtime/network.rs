//! Serves the package relay and the egress proxy on loopback addresses inside a jail.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use cellblock_jail::Jail;
use cellblock_model::{IoContext, Result};
use cellblock_relay::{Egress, Index};
use tokio::task::JoinSet;

/// Fixed, so that the URLs which a resumed process has cached still work. They are above Linux's range
/// of ephemeral ports.
const PACKAGE_INDEX_PORT: u16 = 61_080;
const PROXY_PORT: u16 = 61_081;

/// Adds the servers to `tasks`, and returns the environment variables that point to them.
pub(super) async fn serve_network(
    jail: &Jail,
    package_index: Option<Index>,
    egress: Option<Egress>,
    tasks: &mut JoinSet<()>,
) -> Result<BTreeMap<String, String>> {
    let listen = async |port| {
        let port = if jail.has_private_network() { port } else { 0 };
        let listener = jail
            .listen(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
            .await?;
        let address = listener.local_addr().context("listen in the jail")?;
        Result::<_>::Ok((listener, format!("http://{address}")))
    };
    let mut env = BTreeMap::new();
    let mut set_variables = |names: &[&str], value: &str| {
        env.extend(
            names
                .iter()
                .map(|name| (name.to_string(), value.to_owned())),
        );
    };
    match package_index {
        Some(index) => {
            let (listener, url) = listen(PACKAGE_INDEX_PORT).await?;
            set_variables(
                &["PIP_INDEX_URL", "UV_DEFAULT_INDEX"],
                &format!("{url}/simple/"),
            );
            tasks.spawn(index.serve(listener));
        }
        None => set_variables(&["PIP_NO_INDEX", "UV_OFFLINE"], "1"),
    }
    if let Some(egress) = egress {
        for forward in egress.plan_forwards() {
            let listener = jail.listen(forward.address.into()).await?;
            tasks.spawn(egress.clone().serve_forward(forward, listener));
        }
        let (listener, url) = listen(PROXY_PORT).await?;
        set_variables(
            &["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"],
            &url,
        );
        set_variables(&["NO_PROXY", "no_proxy"], "localhost,127.0.0.1");
        tasks.spawn(egress.serve_proxy(listener));
    }
    Ok(env)
}

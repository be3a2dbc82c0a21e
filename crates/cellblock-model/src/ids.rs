//! The ids of sessions and snapshots, which encode the cluster node that created them.

use uuid::Uuid;

/// 32 random hex digits, for an object that a cluster does not route by.
pub fn generate_id() -> String {
    Uuid::new_v4().simple().to_string()
}

/// A random UUID whose last four hex digits are `node`. Jupyter clients require the hyphenated form.
pub fn generate_routable_id(node: u16) -> String {
    Uuid::from_u128(Uuid::new_v4().as_u128() & !0xffff | u128::from(node)).to_string()
}

pub fn parse_node_index(id: &str) -> Option<u16> {
    Uuid::try_parse(id).ok().map(|id| id.as_u128() as u16)
}

//! JSON that is forwarded verbatim, so that numbers keep their precision.

use std::fmt;
use std::sync::Arc;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

/// Further entries are ignored, to bound the per-entry overhead. Real bundles have a few.
const MAX_ENTRIES: usize = 256;

/// A value that may be megabytes long. An `Arc<RawValue>` could be made only by copying it.
pub type SharedJson = Arc<Box<RawValue>>;

/// A JSON object keyed by MIME type, in the kernel's order. Clones share their content.
#[derive(Clone, Debug, Default, ToSchema)]
#[schema(value_type = Object)]
pub struct Bundle(Arc<[(String, SharedJson)]>);

impl Bundle {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &SharedJson)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn get(&self, mime_type: &str) -> Option<&SharedJson> {
        self.iter()
            .find_map(|(key, value)| (key == mime_type).then_some(value))
    }

    /// The entry's text, if it is a JSON string.
    pub fn text(&self, mime_type: &str) -> Option<String> {
        serde_json::from_str(self.get(mime_type)?.get()).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.iter()
            .map(|(key, value)| estimate_entry_bytes(key, value))
            .sum()
    }

    /// A copy in which `transform` has replaced or removed each value.
    pub(super) fn filter_map(
        &self,
        mut transform: impl FnMut(&str, &SharedJson) -> Option<SharedJson>,
    ) -> Self {
        Self(
            self.iter()
                .filter_map(|(key, value)| Some((key.to_owned(), transform(key, value)?)))
                .collect(),
        )
    }
}

pub(super) fn estimate_entry_bytes(key: &str, value: &RawValue) -> usize {
    size_of::<(String, Box<RawValue>)>() + key.len() + value.get().len()
}

impl Serialize for Bundle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Bundle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(BundleVisitor)
    }
}

struct BundleVisitor;

impl<'de> Visitor<'de> for BundleVisitor {
    type Value = Bundle;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Bundle, A::Error> {
        let mut entries: Vec<(String, SharedJson)> = Vec::new();
        while let Some((key, value)) = map.next_entry()? {
            if entries.len() < MAX_ENTRIES && entries.iter().all(|(existing, _)| *existing != key) {
                entries.push((key, value));
            }
        }
        Ok(Bundle(entries.into()))
    }
}

/// A string's text, or the JSON of any other value.
pub(super) fn to_text(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
}

/// Calls `visit` with the text of each element of an array, or once with that of any other value.
pub(super) fn for_each_text(value: &RawValue, mut visit: impl FnMut(String)) {
    // Checked first, since serde's error would quote the whole value.
    if !value.get().starts_with('[') || value.deserialize_seq(ElementVisitor(&mut visit)).is_err() {
        visit(to_text(value));
    }
}

struct ElementVisitor<F>(F);

impl<'de, F: FnMut(String)> Visitor<'de> for ElementVisitor<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element()? {
            self.0(to_text(element));
        }
        Ok(())
    }
}

//! Directory listings.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustix::fs::FileType;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::{Error, Result, ignore_missing};
use super::handle::get_file_type;
use super::info::{Entry, FileInfo};
use super::path::{FilePath, is_within_path_limits};
use super::storage::Storage;
use super::walk::{Step, Walk};

pub const MAX_PAGE_FILES: usize = 10_000;
/// The maximum size of one result of [`Storage::list_entries`]: about 200,000 typical entries.
const MAX_ENTRIES_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[schema(as = FilePage)]
pub struct Page {
    pub files: Vec<FileInfo>,
    /// Pass this as `after` to get the next page. It is null on the last one.
    pub next: Option<String>,
}

impl Storage {
    /// Lists the regular files under the directory `prefix`, depth first and in name order.
    ///
    /// `limit` is clamped to the range from 1 to [`MAX_PAGE_FILES`].
    pub async fn list_files(
        self: &Arc<Self>,
        prefix: Option<FilePath>,
        after: Option<String>,
        limit: usize,
    ) -> Result<Page> {
        let limit = limit.clamp(1, MAX_PAGE_FILES);
        let mut last = decode_cursor(&after.unwrap_or_default())?;
        let root = prefix.unwrap_or_else(FilePath::root);
        self.run_blocking(&root, move |storage, root| {
            let mut walk = Walk::new(storage.resolver.resolve_directory(root)?)?;
            walk.skip_past(&last)?;
            let mut page = Page::default();
            while let Some(step) = walk.step()? {
                let Step::Found(name, stat) = step else {
                    continue;
                };
                let path = walk.build_path(&name);
                match get_file_type(&stat) {
                    _ if !is_within_path_limits(&path) => {}
                    FileType::Directory => _ = walk.enter(&name)?,
                    FileType::RegularFile if page.files.len() == limit => {
                        page.next = Some(encode_cursor(&last));
                        break;
                    }
                    FileType::RegularFile => {
                        let info = FileInfo::new(root.format_descendant(&path), &stat);
                        page.files.push(info);
                        last = path;
                    }
                    _ => {}
                }
            }
            Ok(page)
        })
        .await
    }

    /// Lists the entries of all types, up to `depth` levels down. A depth of 1 lists the direct
    /// children.
    pub async fn list_entries(
        self: &Arc<Self>,
        path: &FilePath,
        depth: usize,
    ) -> Result<Vec<Entry>> {
        self.run_blocking(path, move |storage, root| {
            let mut walk = Walk::new(storage.resolver.resolve_directory(root)?)?;
            let (mut entries, mut bytes) = (Vec::new(), 0);
            while let Some(step) = walk.step()? {
                let Step::Found(name, _) = step else { continue };
                let path = walk.build_path(&name);
                if !is_within_path_limits(&path) {
                    continue;
                }
                let entry = Entry::read(root.format_descendant(&path), walk.directory(), &name);
                let Some(entry) = ignore_missing(entry)? else {
                    continue;
                };
                bytes += size_of::<Entry>() + entry.path.len();
                bytes += entry.target.as_ref().map_or(0, String::len);
                if bytes > MAX_ENTRIES_BYTES {
                    return Err(Error::InvalidPath(format!(
                        "the listing is larger than {} MiB: request a subdirectory or a smaller depth",
                        MAX_ENTRIES_BYTES >> 20
                    )));
                }
                entries.push(entry);
                if walk.depth() + 1 < depth {
                    walk.enter(&name)?;
                }
            }
            Ok(entries)
        })
        .await
    }
}

/// A cursor encodes the last path's raw bytes, because its UTF-8 representation may be lossy.
fn encode_cursor(last: &Path) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(last.as_os_str().as_bytes())
}

fn decode_cursor(cursor: &str) -> Result<PathBuf> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok();
    bytes
        .filter(|bytes| !bytes.contains(&0))
        .map(|bytes| PathBuf::from(OsString::from_vec(bytes)))
        .filter(|path| path.is_relative() && is_within_path_limits(path))
        .filter(|path| path.iter().all(|name| name != ".." && name != "."))
        .ok_or_else(|| Error::InvalidPath("`after` must be the `next` of an earlier page".into()))
}

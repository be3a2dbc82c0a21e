//! The tools for a session's files.

use std::fs::File;
use std::io::{self, SeekFrom};

use base64::prelude::{BASE64_STANDARD, Engine};
use cellblock_manager::{Download, Error, ErrorKind, MEBIBYTE, Result};
use cellblock_workspace::FilePath;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::images::{self, Source};
use super::{Effect, MAX_TEXT_CHARACTERS, Tool, ToolCall, ToolResponse};

const MAX_IMAGE_FILE_MEBIBYTES: u64 = 32;
const MAX_LISTED_FILES: usize = 200;

/// Write a file into a session, replacing any at that path. Use it for content that you already
/// have, such as a small CSV or a Python module. Have run_code write what code can produce.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UploadFile {
    /// Where to put it, relative to the working directory, such as "data/sales.csv".
    path: String,
    /// The whole content of the file.
    content: String,
    /// How content is written: "text", the default, or "base64" for a binary file.
    #[serde(default)]
    encoding: Encoding,
    /// The session_id from an earlier response. Leave it out to start a new, empty session.
    session_id: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    #[serde(alias = "utf-8")]
    Text,
    Base64,
}

impl Tool for UploadFile {
    const NAME: &str = "upload_file";
    const EFFECT: Effect = Effect::Destructive;

    async fn run(mut self, call: ToolCall) -> Result<ToolResponse> {
        let path = parse_path(&self.path)?;
        let bytes = match self.encoding {
            Encoding::Text => self.content.into_bytes(),
            Encoding::Base64 => {
                self.content
                    .retain(|character| !character.is_ascii_whitespace());
                BASE64_STANDARD.decode(self.content).map_err(|error| {
                    ErrorKind::Invalid.with_message(format!("content is not base64: {error}"))
                })?
            }
        };
        call.run_in_session(self.session_id, async move |session| {
            let size = bytes.len() as u64;
            let mut upload = session
                .open_files()?
                .start_upload(&path, Some(size))
                .await?;
            upload.write(bytes.into()).await?;
            upload.commit().await?;
            let path = path.to_jail_path();
            Ok(ToolResponse::new(format!("Wrote {size} bytes to {path}.")))
        })
        .await
    }
}

/// Read a file of a session: text as text, and a PNG or JPEG as an image. A long text comes in
/// parts. For Excel, Parquet, PDF and other binary files, and to summarise large ones, use run_code.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// The session_id from an earlier response.
    session_id: String,
    /// The file, relative to the working directory.
    path: String,
    /// The byte offset to continue a long text from, as the previous response gave it.
    #[serde(default)]
    offset: u64,
}

impl Tool for ReadFile {
    const NAME: &str = "read_file";
    const EFFECT: Effect = Effect::ReadOnly;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let (path, offset) = (parse_path(&self.path)?, self.offset);
        let files = call.open_session(&self.session_id)?.open_files()?;
        let Download::File { file, info, .. } = files.download(&path).await? else {
            let error =
                ErrorKind::Conflict.with_message(format!("{} is a directory", path.to_jail_path()));
            return Err(error.with_hint("list_files lists its contents"));
        };
        if offset > info.size {
            return Err(ErrorKind::Invalid.with_message(format!(
                "offset is {offset}; the file size is {} bytes",
                info.size
            )));
        }
        let chunk = read_chunk(&file, offset, MAX_TEXT_CHARACTERS as u64).await?;
        let name = format!("{} ({} bytes)", info.path, info.size);
        if offset == 0 && images::is_image(&chunk) {
            return read_image(&file, info.size, name).await;
        }
        if chunk.contains(&0) {
            let error =
                ErrorKind::Invalid.with_message(format!("{name} is not text, a PNG or a JPEG"));
            return Err(error.with_hint("open it with run_code"));
        }
        Ok(ToolResponse::new(describe_text(&chunk, offset, info.size)))
    }
}

async fn read_chunk(file: &File, offset: u64, max_bytes: u64) -> Result<Vec<u8>> {
    let reading = async {
        let (mut file, mut bytes) = (tokio::fs::File::from_std(file.try_clone()?), Vec::new());
        file.seek(SeekFrom::Start(offset)).await?;
        file.take(max_bytes).read_to_end(&mut bytes).await?;
        io::Result::Ok(bytes)
    };
    let map_read_error =
        |error| ErrorKind::Internal.with_message(format!("cannot read the file: {error}"));
    reading.await.map_err(map_read_error)
}

async fn read_image(file: &File, size: u64, name: String) -> Result<ToolResponse> {
    let build_error = |kind: ErrorKind, cause: String| {
        let error = kind.with_message(format!("{name} cannot be shown: {cause}"));
        error.with_hint("open it with run_code, and display a smaller copy")
    };
    if size > MAX_IMAGE_FILE_MEBIBYTES * MEBIBYTE {
        let cause = format!("it is larger than {MAX_IMAGE_FILE_MEBIBYTES} MiB");
        return Err(build_error(ErrorKind::TooLarge, cause));
    }
    let source = Source::Bytes(read_chunk(file, 0, size).await?);
    let prepared = images::prepare_images(vec![source]).await.into_iter();
    let mut response = ToolResponse::new(&name);
    response.images = prepared
        .collect::<Result<_, _>>()
        .map_err(|cause| build_error(ErrorKind::Invalid, cause))?;
    Ok(response)
}

fn describe_text(mut chunk: &[u8], offset: u64, size: u64) -> String {
    let has_more = offset + (chunk.len() as u64) < size;
    if has_more && let Some(last) = chunk.utf8_chunks().last() {
        // A UTF-8 sequence that is split at the chunk boundary belongs to the next chunk.
        chunk = &chunk[..chunk.len() - last.invalid().len()];
    }
    let mut text = String::from_utf8_lossy(chunk).into_owned();
    if text.as_bytes() != chunk {
        text += "\n[Bytes that are not UTF-8 are shown as \u{fffd}.]";
    }
    if has_more {
        let next = offset + chunk.len() as u64;
        text += &format!("\n[The file has {size} bytes. To continue, pass offset: {next}]");
    }
    match text.is_empty() {
        true => "(empty)".to_owned(),
        false => text,
    }
}

/// List the files in a session's working directory and its subdirectories, with their sizes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListFiles {
    /// The session_id from an earlier response.
    session_id: String,
    /// A subdirectory to list instead.
    path: Option<String>,
}

impl Tool for ListFiles {
    const NAME: &str = "list_files";
    const EFFECT: Effect = Effect::ReadOnly;

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let directory = self.path.as_deref().map(parse_path).transpose()?;
        let session = call.open_session(&self.session_id)?;
        let page = session
            .open_files()?
            .list_files(directory, None, MAX_LISTED_FILES)
            .await?;
        let files = page.files.iter();
        let mut response = match page.files.is_empty() {
            true => ToolResponse::new("(no files)"),
            false => ToolResponse::from_lines(
                files.map(|file| format!("{} ({} bytes)", file.path, file.size)),
            ),
        };
        if page.next.is_some() {
            response.text += "\n[There are more: pass a subdirectory as path, or use run_code.]";
        }
        for name in &session.settings().datasets {
            response.text +=
                &format!("\n[The user's data is at /data/{name}: list it with run_code.]");
        }
        Ok(response)
    }
}

/// Parses a path as code in the jail would write it: relative, or under `/home/user`, `/mnt/data`
/// or `/tmp`.
fn parse_path(text: &str) -> Result<FilePath> {
    FilePath::parse_jail_path(text).map_err(|error| match Error::from(error) {
        error if error.kind == ErrorKind::Forbidden => error.with_hint(
            "this tool reaches /home/user and /tmp; read /data and the rest with run_code",
        ),
        error => error,
    })
}

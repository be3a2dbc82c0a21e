//! The HTML format of a project page (PEPs 503, 592, 658 and 714).

use html5gum::{StartTag, Token, Tokenizer};
use percent_encoding::percent_decode_str;
use url::Url;

use super::listing::{Hashes, ListedFile, Listing};
use super::policy::Project;

pub(super) const MEDIA_TYPE: &str = "application/vnd.pypi.simple.v1+html";

pub(super) fn parse(page: &[u8], page_url: &Url) -> Listing {
    let mut base = None;
    let mut files = Vec::new();
    for Ok(token) in Tokenizer::new(page) {
        let Token::StartTag(tag) = token else {
            continue;
        };
        match tag.name.as_slice() {
            b"base" if base.is_none() => {
                base = get_attribute(&tag, "href").and_then(|href| page_url.join(&href).ok())
            }
            b"a" => files.extend(parse_anchor(&tag, base.as_ref().unwrap_or(page_url))),
            _ => {}
        }
    }
    Listing {
        files,
        versions: None,
    }
}

/// Returns the project names on an index's root page: the links to direct children of `page_url`.
pub(super) fn parse_project_names(page: &[u8], page_url: &Url) -> Vec<String> {
    let get_name = |link: ListedFile| {
        let name = link.url.path().strip_prefix(page_url.path())?;
        let name = name.trim_end_matches("index.html").trim_end_matches('/');
        Project::parse(name).map(|project| project.to_string())
    };
    parse(page, page_url)
        .files
        .into_iter()
        .filter_map(get_name)
        .collect()
}

fn get_attribute(tag: &StartTag<()>, name: &str) -> Option<String> {
    tag.attributes
        .get(name.as_bytes())
        .map(|value| String::from_utf8_lossy(value).into_owned())
}

fn parse_anchor(anchor: &StartTag<()>, base: &Url) -> Option<ListedFile> {
    let url = base.join(&get_attribute(anchor, "href")?).ok()?;
    let metadata = get_attribute(anchor, "data-core-metadata")
        .or_else(|| get_attribute(anchor, "data-dist-info-metadata"));
    Some(ListedFile {
        filename: percent_decode_str(url.path_segments()?.next_back()?)
            .decode_utf8_lossy()
            .into_owned(),
        source_index: 0,
        hashes: parse_hashes(url.fragment().unwrap_or_default()),
        requires_python: get_attribute(anchor, "data-requires-python"),
        yanked: get_attribute(anchor, "data-yanked"),
        size: get_attribute(anchor, "data-size").and_then(|size| size.parse().ok()),
        upload_time: get_attribute(anchor, "data-upload-time"),
        metadata: metadata
            .filter(|value| value != "false")
            .map(|value| parse_hashes(&value)),
        url,
    })
}

fn parse_hashes(text: &str) -> Hashes {
    let pairs = url::form_urlencoded::parse(text.as_bytes()).into_owned();
    pairs
        .filter(|(_, digest)| {
            !digest.is_empty() && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
        .collect()
}

pub(super) fn render(listing: &Listing, project: &Project) -> Vec<u8> {
    let mut page = format!(
        "<!DOCTYPE html>\n<html><head><meta charset=\"utf-8\"><meta name=\"pypi:repository-version\" content=\"1.0\">\
         <title>{project}</title></head><body>\n"
    );
    for file in &listing.files {
        let fragment = format_preferred_hash(&file.hashes)
            .map(|hash| format!("#{hash}"))
            .unwrap_or_default();
        let metadata = file
            .metadata
            .as_ref()
            .map(|hashes| format_preferred_hash(hashes).unwrap_or_else(|| "true".to_owned()));
        let attributes = [
            ("href", &Some(file.build_relay_path(project) + &fragment)),
            ("data-requires-python", &file.requires_python),
            ("data-yanked", &file.yanked),
            ("data-size", &file.size.map(|size| size.to_string())),
            ("data-upload-time", &file.upload_time),
            ("data-core-metadata", &metadata),
            ("data-dist-info-metadata", &metadata),
        ];
        page += "<a";
        for (name, value) in attributes {
            if let Some(value) = value {
                page += &format!(" {name}=\"{}\"", escape_attribute(value));
            }
        }
        page += &format!(">{}</a><br>\n", file.filename);
    }
    (page + "</body></html>\n").into_bytes()
}

/// The HTML format allows one hash for each file. SHA-256 is preferred.
fn format_preferred_hash(hashes: &Hashes) -> Option<String> {
    let (algorithm, digest) = hashes
        .get_key_value("sha256")
        .or_else(|| hashes.last_key_value())?;
    Some(format!("{algorithm}={digest}"))
}

fn escape_attribute(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('"', "&quot;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

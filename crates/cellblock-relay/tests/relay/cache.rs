//! The relay's cache: hits, expiry and eviction.

use std::fs;

use futures_util::future::join_all;
use reqwest::Method;

use crate::origin::Origin;
use crate::relay::{HTML, Relay, publish};

fn build_content(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[tokio::test]
async fn concurrent_clients_share_one_streaming_download() {
    let index = Origin::start().await;
    let wheel = build_content(600_000);
    let file = publish(&index, "big", &wheel);
    let barrier = index.delay_response("/pool/big-1.0.zip");
    let relay = Relay::start(&index).await;

    let mut responses = join_all((0..8).map(|_| relay.get(&file))).await;
    let start = responses[7].chunk().await.unwrap().unwrap();
    assert!(wheel.starts_with(&start));
    responses.pop();
    // The download continues after the first client disconnects.
    responses.remove(0);
    barrier.close();
    for response in responses {
        assert!(response.bytes().await.unwrap() == wheel);
    }
    assert_eq!(
        (
            index.count_requests("/simple/big/"),
            index.count_requests("/pool/big-1.0.zip")
        ),
        (1, 1)
    );
}

#[tokio::test]
async fn file_with_wrong_hash_is_neither_delivered_nor_cached() {
    let index = Origin::start().await;
    let file = publish(&index, "lib", build_content(1000));
    index.set_response("/pool/lib-1.0.zip", "200 OK", [7; 1000]);
    let barrier = index.delay_response("/pool/lib-1.0.zip");
    let relay = Relay::start(&index).await;

    let in_progress = relay.get(&file).await;
    assert_eq!(in_progress.status(), 200);
    barrier.close();
    assert!(in_progress.bytes().await.is_err());
    let ranged = relay
        .request(Method::GET, &file)
        .header("range", "bytes=0-9")
        .send()
        .await
        .unwrap();
    assert!(
        ranged
            .text()
            .await
            .unwrap()
            .contains("does not have the SHA-256 hash")
    );
    assert_eq!(relay.list_cached_files().await.len(), 1, "only the page");

    publish(&index, "lib", build_content(1000));
    assert_eq!(
        relay.get(&file).await.bytes().await.unwrap(),
        build_content(1000)
    );
}

#[tokio::test]
async fn head_and_range_requests_are_served_from_the_cache() {
    let index = Origin::start().await;
    let file = publish(&index, "lib", "0123456789");
    let relay = Relay::start(&index).await;

    let head = relay.request(Method::HEAD, &file).send().await.unwrap();
    assert_eq!(
        [
            &head.headers()["content-length"],
            &head.headers()["accept-ranges"]
        ],
        ["10", "bytes"]
    );
    for (range, expected) in [
        ("bytes=2-4", "206 bytes 2-4/10 234"),
        ("bytes=7-", "206 bytes 7-9/10 789"),
        ("bytes=-2", "206 bytes 8-9/10 89"),
        ("bytes=-99", "206 bytes 0-9/10 0123456789"),
        ("bytes=9-18446744073709551615", "206 bytes 9-9/10 9"),
        ("bytes=10-", "416 bytes */10 "),
        ("bytes=4-2", "200  0123456789"),
        ("bytes=0-1,3-4", "200  0123456789"),
    ] {
        let response = relay
            .request(Method::GET, &file)
            .header("range", range)
            .send()
            .await
            .unwrap();
        let span = response
            .headers()
            .get("content-range")
            .map_or("", |span| span.to_str().unwrap())
            .to_owned();
        assert_eq!(
            format!(
                "{} {span} {}",
                response.status().as_u16(),
                response.text().await.unwrap()
            ),
            expected
        );
    }
    let changed = relay
        .request(Method::GET, &file)
        .header("range", "bytes=2-4")
        .header("if-range", "\"other\"");
    assert_eq!(changed.send().await.unwrap().status(), 200);
    assert_eq!(index.count_requests("/pool/lib-1.0.zip"), 1);
}

#[tokio::test]
async fn stale_page_is_refreshed_or_served_until_its_project_is_deleted() {
    let index = Origin::start().await;
    let file = publish(&index, "lib", "first");
    let mut relay = Relay::start(&index).await;
    assert_eq!(relay.fetch_text(&file).await, "200 first");

    publish(&index, "lib", "second");
    assert_eq!(relay.fetch_text(&file).await, "200 first");
    relay.expire_cache().await;
    assert_eq!(relay.fetch_text(&file).await, "200 second");

    index.set_response("/simple/lib/", "503 Unavailable", "");
    index.set_response("/pool/lib-1.0.zip", "503 Unavailable", "");
    relay.expire_cache().await;
    relay.restart().await;
    assert_eq!(relay.fetch_text(&file).await, "200 second");

    index.set_response("/simple/lib/", "404 Not Found", "");
    assert!(relay.fetch_text(&file).await.starts_with("404"));
    index.set_response("/simple/lib/", "503 Unavailable", "");
    assert!(relay.fetch_text(&file).await.starts_with("502"));
}

#[tokio::test]
async fn file_without_hash_expires_with_its_page() {
    let index = Origin::start().await;
    index.set_response("/simple/lib/", HTML, "<a href='/lib-1.zip'>");
    index.set_response("/lib-1.zip", "200 OK", "first");
    let relay = Relay::start(&index).await;
    assert_eq!(relay.fetch_text("/files/lib/lib-1.zip").await, "200 first");
    index.set_response("/lib-1.zip", "200 OK", "second");
    assert_eq!(relay.fetch_text("/files/lib/lib-1.zip").await, "200 first");
    relay.expire_cache().await;
    assert_eq!(relay.fetch_text("/files/lib/lib-1.zip").await, "200 second");
}

#[tokio::test]
async fn least_recently_used_file_is_evicted() {
    const CAPACITY_BYTES: u64 = 250_000;
    let index = Origin::start().await;
    let [used, unused, new] =
        ["used", "unused", "new"].map(|name| publish(&index, name, build_content(100_000)));
    let huge = publish(&index, "huge", build_content(300_000));
    let relay = Relay::start_with(&index, |config| config.cache_bytes = CAPACITY_BYTES).await;

    for file in [&used, &unused, &used, &new, &used, &unused] {
        assert!(relay.get(file).await.bytes().await.unwrap() == build_content(100_000));
        let cached = relay.list_cached_files().await;
        assert!(
            cached
                .iter()
                .map(|file| fs::metadata(file).unwrap().len())
                .sum::<u64>()
                <= CAPACITY_BYTES
        );
    }
    assert_eq!(
        (
            index.count_requests("/pool/used-1.0.zip"),
            index.count_requests("/pool/unused-1.0.zip")
        ),
        (1, 2)
    );
    assert!(
        relay
            .fetch_text(&huge)
            .await
            .contains("holds 250000 bytes, and downloads need 300000")
    );
}

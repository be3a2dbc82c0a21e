use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use super::*;

#[tokio::test]
async fn uploads_keep_their_name_and_bytes_and_belong_to_the_jail() {
    let fixture = Fixture::new();
    let name = "报告/销售 Q1+50% #2.csv";
    for contents in [generate_random_bytes(3 * MIB + 5), Vec::new()] {
        let info = fixture.upload(name, &contents).await.unwrap();
        assert_eq!((&*info.path, info.size), (name, contents.len() as u64));
        assert!(fs::read(fixture.home(name)).unwrap() == contents);
        let page = fixture.storage.list_files(None, None, 10).await.unwrap();
        assert_eq!(page.files, [info]);
    }
    let user = get_owner().map_or(rustix::process::geteuid().as_raw(), |(user, _)| user);
    for created in ["", "报告", name] {
        assert_eq!(fixture.home(created).metadata().unwrap().uid(), user);
    }
    fixture.chmod(name, 0o4755);
    fixture.upload(name, "#!/bin/sh").await.unwrap();
    assert_eq!(fixture.storage.stat(&path(name)).await.unwrap().mode, 0o755);
    assert_eq!(fixture.upload("/tmp/a", "x").await.unwrap().path, "/tmp/a");
    assert!(fixture.root.join("session/tmp/a").exists());
}

#[tokio::test]
async fn an_unfinished_upload_leaves_nothing() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    fixture.write("old", "intact");
    let before = storage.measure_usage().await.unwrap();
    for name in ["old", "new/file"] {
        let mut upload = storage.start_upload(&path(name), None).await.unwrap();
        upload
            .write(generate_random_bytes(3 * MIB).into())
            .await
            .unwrap();
        assert_eq!(storage.measure_usage().await.unwrap(), before);
    }
    let mut short = storage.start_upload(&path("old"), Some(4)).await.unwrap();
    short.write("abc".into()).await.unwrap();
    assert_fails!(short.commit().await, LengthMismatch);
    let mut long = storage.start_upload(&path("old"), Some(2)).await.unwrap();
    assert_fails!(long.write("abc".into()).await, LengthMismatch);
    assert_fails!(long.commit().await, LengthMismatch);
    assert_eq!(storage.measure_usage().await.unwrap(), before);
    assert_eq!(fixture.download("old").await.unwrap(), "intact");
}

#[tokio::test]
async fn directories_are_created_listed_renamed_and_removed() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    let created = storage.create_directory(&path("a/b")).await.unwrap();
    assert_eq!((created.kind, created.name()), (EntryKind::Directory, "b"));
    assert_fails!(storage.create_directory(&path("a/b")).await, Exists);
    fixture.write("a/b/file", "text");
    fixture.link("a/link", "b/file");
    assert_fails!(
        storage.create_directory(&path("a/b/file")).await,
        NotADirectory
    );
    assert_fails!(fixture.upload("a/b", "x").await, NotAFile);
    assert_fails!(fixture.upload("", "x").await, NotAFile);
    assert!(matches!(
        storage.open_file(&path("a")).await,
        Ok(Opened::Directory)
    ));

    let entries = storage.list_entries(&path("a"), 1).await.unwrap();
    let described: Vec<_> = (entries.iter())
        .map(|entry| (&*entry.path, entry.kind, entry.target.as_deref()))
        .collect();
    let link = ("a/link", EntryKind::Symlink, Some("b/file"));
    assert_eq!(described, [("a/b", EntryKind::Directory, None), link]);
    assert_eq!(storage.list_entries(&path("a"), 2).await.unwrap().len(), 3);

    assert_fails!(
        storage.rename(&path("a"), &path("a/b/c")).await,
        InvalidPath
    );
    assert_fails!(storage.rename(&path("no"), &path("c")).await, NotFound);
    storage.rename(&path("a"), &path("/tmp/c/d")).await.unwrap();
    assert_eq!(fixture.download("/tmp/c/d/link").await.unwrap(), "text");
    assert_fails!(storage.remove(&path("/tmp")).await, InvalidPath);
    storage.remove(&path("/tmp/c")).await.unwrap();
    assert_fails!(storage.remove(&path("/tmp/c")).await, NotFound);
}

#[tokio::test]
async fn restrictive_modes_are_bypassed_and_preserved() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    fixture.write("locked/inner/file", "text");
    for name in ["locked/inner/file", "locked/inner", "locked"] {
        fixture.chmod(name, 0);
    }
    assert_eq!(fixture.download("locked/inner/file").await.unwrap(), "text");
    fixture.upload("locked/new", "x").await.unwrap();
    assert_eq!(
        fixture.list_paths().await,
        ["locked/inner/file", "locked/new"]
    );
    assert_eq!(fixture.read_archive("locked").await.unwrap()[1].1, b"text");
    storage
        .rename(&path("locked/inner"), &path("moved"))
        .await
        .unwrap();
    for name in ["locked", "moved", "moved/file"] {
        assert_eq!(storage.stat(&path(name)).await.unwrap().mode, 0);
    }
    storage.remove(&path("moved")).await.unwrap();
}

#[tokio::test]
async fn pagination_returns_each_file_once() {
    let fixture = Fixture::new();
    let storage = &fixture.storage;
    let names: [&[u8]; 7] = [
        b"a/b/c", b"a/d", b"a.txt", b"z/y", b"\xfe/1", b"\xfe/2", b"\xff",
    ];
    for (size, name) in names.into_iter().enumerate() {
        fixture.write(OsStr::from_bytes(name), "x".repeat(size));
    }
    for limit in 1..=7 {
        let (mut sizes, mut after) = (Vec::new(), None);
        loop {
            let page = storage.list_files(None, after, limit).await.unwrap();
            assert!((1..=limit).contains(&page.files.len()));
            sizes.extend(page.files.iter().map(|file| file.size));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        assert_eq!(sizes, [0, 1, 2, 3, 4, 5, 6]);
    }
    let first = storage.list_files(Some(path("a")), None, 1).await.unwrap();
    storage.remove(&path("a/b")).await.unwrap();
    let second = storage
        .list_files(Some(path("a")), first.next, 1)
        .await
        .unwrap();
    assert_eq!(second.files[0].path, "a/d");
    // The second is `../tmp`.
    for cursor in ["not a cursor", "Li4vdG1w"] {
        assert_fails!(
            storage.list_files(None, Some(cursor.into()), 1).await,
            InvalidPath
        );
    }
}

#[tokio::test]
async fn archive_omits_symlinks_that_escape_the_directory() {
    let fixture = Fixture::new();
    let large = generate_random_bytes(MIB + 1);
    fixture.write("out/sub/数据.bin", &large);
    fixture.write("out/..\\up", "");
    fixture.write(OsStr::from_bytes(b"out/\xe9"), "latin");
    fixture.link("out/inside", "sub");
    fixture.link("out/escape", "../../../outside/secret");
    fixture.link("out/absolute", fixture.outside());
    let entries = fixture.read_archive("out").await.unwrap();
    let names: Vec<_> = entries.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["..%5Cup", "inside", "sub/", "sub/数据.bin", "%E9"]);
    assert!(entries[3].1 == large);
    assert_fails!(fixture.read_archive("missing").await, NotFound);

    fixture.create_nested_directories(MAX_DEPTH);
    assert_fails!(fixture.read_archive("").await, Io);
    assert_eq!(fixture.read_archive("deep").await.unwrap().len(), MAX_DEPTH);
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_through_separate_storage_instances_do_not_interfere() {
    let fixture = Fixture::new();
    let uploader = |name: &'static str| {
        let storage = Storage::open(
            open_descriptor(&fixture.root.join("session")).into(),
            get_owner(),
        )
        .unwrap();
        let file = fixture.home(name);
        tokio::spawn(async move {
            for _ in 0..500 {
                let mut upload = storage.start_upload(&path(name), None).await.unwrap();
                upload.write(name.into()).await.unwrap();
                upload.commit().await.unwrap();
                assert_eq!(fs::read_to_string(&file).unwrap(), name);
            }
        })
    };
    for uploads in ["a", "b", "c", "d"].map(uploader) {
        uploads.await.unwrap();
    }
}

use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};

use rustix::fs::XattrFlags;

use super::*;

fn copy_home(from: &Fixture, to: &Fixture) -> Result<Usage> {
    let (from, to) = (
        open_descriptor(&from.home("")),
        open_descriptor(&to.home("")),
    );
    copy_tree(from.as_fd(), to.as_fd(), get_owner())
}

#[tokio::test]
async fn copy_preserves_contents_and_metadata() {
    let (source, target) = (Fixture::new(), Fixture::new());
    source.write("locked/tool", "text");
    fs::hard_link(source.home("locked/tool"), source.home("same")).unwrap();
    let sparse = File::create(source.home("sparse")).unwrap();
    sparse.write_all_at(b"middle", 100 * MIB).unwrap();
    sparse.set_len(200 * MIB).unwrap();
    source.link("link", source.outside());
    source.fifo("fifo");
    let whiteout = FileType::CharacterDevice;
    rustix::fs::mknodat(CWD, source.home("whiteout"), whiteout, Mode::empty(), 0).unwrap();
    let opaque = "user.overlay.opaque";
    rustix::fs::setxattr(source.home("locked"), opaque, b"y", XattrFlags::empty()).unwrap();
    source.chmod("locked/tool", 0o6511);
    source.chmod("locked", 0);

    let usage = copy_home(&source, &target).unwrap();
    assert_eq!(
        usage,
        Usage::measure(open_descriptor(&target.home(""))).unwrap()
    );
    assert!(usage.bytes < MIB);
    let get_metadata = |fixture: &Fixture, name| fixture.home(name).symlink_metadata().unwrap();
    let user = get_metadata(&target, "").uid();
    for name in ["locked", "same", "sparse", "link"] {
        let (original, copy) = (get_metadata(&source, name), get_metadata(&target, name));
        assert_eq!(copy.modified().unwrap(), original.modified().unwrap());
        assert_eq!((copy.mode(), copy.uid()), (original.mode() & !0o6000, user));
    }
    target.chmod("locked", 0o700);
    assert_eq!(target.download("locked/tool").await.unwrap(), "text");
    assert_eq!(
        get_metadata(&target, "locked/tool").ino(),
        get_metadata(&target, "same").ino()
    );
    assert_eq!(get_metadata(&target, "same").nlink(), 2);
    assert_eq!(get_metadata(&target, "sparse").len(), 200 * MIB);
    let mut read = [0; 6];
    let copied = File::open(target.home("sparse")).unwrap();
    copied.read_exact_at(&mut read, 100 * MIB).unwrap();
    assert_eq!(&read, b"middle");
    assert_eq!(
        rustix::fs::getxattr(target.home("locked"), opaque, &mut read),
        Ok(1)
    );
    assert!(
        get_metadata(&target, "whiteout")
            .file_type()
            .is_char_device()
    );
    assert_eq!(
        fs::read_link(target.home("link")).unwrap(),
        source.outside()
    );
    assert_eq!(fs::read_dir(target.home("")).unwrap().count(), 5);
}

#[test]
fn a_copy_of_a_changing_tree_stays_inside_it() {
    let source = Fixture::new();
    source.write("steady", "text");
    let copies = || {
        for _ in 0..40 {
            let target = Fixture::new();
            copy_home(&source, &target).unwrap();
            assert_eq!(block_on(target.download("steady")).unwrap(), "text");
            let names = block_on(target.list_paths());
            assert!(names.iter().all(|name| !name.ends_with("secret")));
        }
    };
    std::thread::scope(|scope| {
        let copies = scope.spawn(copies);
        while !copies.is_finished() {
            source.write("changing/a", "x");
            fs::remove_dir_all(source.home("changing")).unwrap();
            source.link("changing", source.outside());
            fs::remove_file(source.home("changing")).unwrap();
        }
    });
}

#[tokio::test]
async fn deep_trees_are_copied_measured_and_removed() {
    let (source, target) = (Fixture::new(), Fixture::new());
    source.create_nested_directories(3000);
    let usage = copy_home(&source, &target).unwrap();
    assert_eq!(usage.inodes, 3001);
    assert!(usage.bytes >= MIB);
    assert!(target.storage.measure_usage().await.unwrap().inodes > 3001);
    assert!(target.list_paths().await.is_empty());
    target.storage.remove(&path("deep")).await.unwrap();
    assert_eq!(fs::read_dir(target.home("")).unwrap().count(), 0);
}

#[tokio::test]
async fn removal_ignores_modes_and_follows_no_link() {
    let fixture = Fixture::new();
    let directories = "locked/".repeat(40);
    fixture.write(format!("{directories}file"), "x");
    fixture.link("locked/link", fixture.outside());
    fixture.link("link", fixture.outside());
    (1..=40)
        .rev()
        .for_each(|depth| fixture.chmod(&"locked/".repeat(depth), 0));
    for name in ["locked", "link"] {
        fixture.storage.remove(&path(name)).await.unwrap();
    }
    assert_eq!(fs::read_dir(fixture.home("")).unwrap().count(), 0);
    fixture.assert_outside_untouched();
}

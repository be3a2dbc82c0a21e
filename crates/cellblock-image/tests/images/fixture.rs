//! Runs `subject.py` under the host's Python, without a jail.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use cellblock_image::{
    CaptureOptions, FrozenProcess, Image, Key, Result, ThawMessage, capture_image, load_image,
};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;

pub(crate) const KEY: Key = Key([7; 32]);
const SOURCE_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");

pub(crate) struct Fixture {
    directory: TempDir,
    children: Vec<Child>,
}

pub(crate) struct Subject(BufReader<UnixStream>);

impl Fixture {
    pub(crate) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        std::fs::write(
            directory.path().join("libcellblock_checkpoint.so"),
            cellblock_checkpoint::SHARED_LIBRARY,
        )
        .unwrap();
        let binding = Path::new(SOURCE_DIRECTORY)
            .join("../../python-env/cellblock_kernel/checkpoint/native.py");
        std::fs::copy(binding, directory.path().join("native.py")).unwrap();
        Self {
            directory,
            children: Vec::new(),
        }
    }

    pub(crate) fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn spawn(&mut self, role: &str) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new("python3");
        command
            .arg("-IS")
            .arg(Path::new(SOURCE_DIRECTORY).join("tests/images/subject.py"))
            .arg(self.directory.path())
            .arg(role);
        self.children.push(
            command
                .current_dir(self.directory.path())
                .stdin(OwnedFd::from(theirs))
                .spawn()
                .unwrap(),
        );
        ours
    }

    pub(crate) fn start_subject(&mut self) -> Subject {
        Subject::new(self.spawn("subject"))
    }

    pub(crate) fn get_options(&self) -> CaptureOptions<'_> {
        CaptureOptions {
            parent_directory: self.directory.path(),
            base: None,
            previous: None,
            key: None,
            lasting_directory: "/usr",
            save_dev_shm: false,
            max_bytes: 1 << 30,
            metadata: serde_json::value::to_raw_value("metadata").unwrap(),
        }
    }

    pub(crate) fn write_image(
        &self,
        name: &str,
        checkpoint: &mut FrozenProcess,
        options: CaptureOptions,
    ) -> Image {
        let pending = capture_image(checkpoint, options, |_| ControlFlow::Continue(())).unwrap();
        pending.install(&self.get_path(name)).unwrap();
        Image::open(&self.get_path(name), &KEY).unwrap()
    }

    pub(crate) fn load(&mut self, image: &Image) -> Result<FrozenProcess> {
        loop {
            let mut loader = FrozenProcess::connect(self.spawn("loader"))?;
            match load_image(&mut loader, image) {
                Err(cellblock_image::Error::AddressConflict(_)) => {}
                result => return result.map(|()| loader),
            }
        }
    }

    /// Ends the subject, and continues it in a new process through an image.
    pub(crate) fn resume_elsewhere(&mut self, mut subject: Subject) -> (Subject, String) {
        let image = self.write_image("image", &mut subject.take_checkpoint(), self.get_options());
        subject.end();
        thaw(&self.load(&image).unwrap())
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Also returns the kinds of the differences that the thaw reported.
pub(crate) fn thaw(checkpoint: &FrozenProcess) -> (Subject, String) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    checkpoint
        .request_thaw(
            [
                theirs.as_fd(),
                std::io::stdout().as_fd(),
                std::io::stderr().as_fd(),
            ],
            false,
        )
        .unwrap();
    drop(theirs);
    loop {
        let mut message = [[0; 8]; 2];
        ours.read_exact(message.as_flattened_mut()).unwrap();
        match message.map(u64::from_le_bytes) {
            [kind, _] if kind == ThawMessage::RequestId as u64 => ours.write_all(&[0]).unwrap(),
            [kind, value] => break assert_eq!(kind, ThawMessage::Done as u64, "errno {value}"),
        }
    }
    let mut subject = Subject::new(ours);
    let differences = subject.read_result();
    (subject, differences)
}

impl Subject {
    fn new(socket: UnixStream) -> Self {
        socket
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        Self(BufReader::new(socket))
    }

    fn read_result(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the subject is alive")
    }

    /// The `repr` of the last line, or a traceback.
    pub(crate) fn evaluate(&mut self, code: &str) -> String {
        self.0
            .get_mut()
            .write_all(&serde_json::to_vec(code).unwrap())
            .unwrap();
        self.read_result()
    }

    pub(crate) fn run(&mut self, code: &str) {
        assert_eq!(self.evaluate(&format!("{code}\nNone")), "None");
    }

    pub(crate) fn take_checkpoint(&mut self) -> FrozenProcess {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (mut space, attached) = (
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
            [theirs.as_fd()],
        );
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&attached));
        rustix::net::sendmsg(
            self.0.get_ref(),
            &[IoSlice::new(b".")],
            &mut ancillary,
            SendFlags::empty(),
        )
        .unwrap();
        drop(theirs);
        assert_eq!(self.read_result(), "[]");
        FrozenProcess::connect(ours).unwrap()
    }

    /// Returns once the process has released its locks and ports.
    pub(crate) fn end(mut self) {
        let pid = self.evaluate("os.getpid()");
        drop(self);
        let has_descriptors = || {
            std::fs::read_dir(format!("/proc/{pid}/fd"))
                .is_ok_and(|mut entries| entries.next().is_some())
        };
        let has_threads = || {
            std::fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|entries| entries.count() > 1)
        };
        while has_descriptors() || has_threads() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Linux closes the files of an exiting process just after it has emptied that directory.
        std::thread::sleep(Duration::from_millis(20));
    }
}

//! The files that are embedded in the binary.

/// Pairs of a relative path and the contents of that file.
pub(crate) type Files = &'static [(&'static str, &'static [u8])];

pub(crate) static REQUIREMENTS: &str = include_str!("../../../python-env/requirements.in");
pub(crate) static LOCK: &str = include_str!("../../../python-env/requirements.txt");

pub(crate) static KERNEL: Files = include!(concat!(env!("OUT_DIR"), "/kernel_files.rs"));

macro_rules! fonts {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../../fonts/", $name)))),*]
    };
}

pub(crate) static FONTS: Files =
    fonts!["LICENSE", "NotoSansCJK-Bold.ttc", "NotoSansCJK-Regular.ttc"];

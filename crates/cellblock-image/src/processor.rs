//! The instruction set extensions of this host.
//!
//! Libraries choose their code paths when they load, so an image needs every extension that its
//! original host had.

macro_rules! detect_features {
    ($detect:ident: $($feature:tt)*) => {
        [$(($feature, std::arch::$detect!($feature))),*]
    };
}

pub(crate) fn list_features() -> Vec<String> {
    #[cfg(target_arch = "x86_64")]
    let features = detect_features!(is_x86_feature_detected:
        "adx" "aes" "avx" "avx2" "avx512bf16" "avx512bitalg" "avx512bw" "avx512cd" "avx512dq" "avx512f"
        "avx512fp16" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vl" "avx512vnni" "avx512vpopcntdq"
        "avxvnni" "bmi1" "bmi2" "f16c" "fma" "gfni" "lzcnt" "movbe" "pclmulqdq" "popcnt" "rdrand" "rdseed"
        "rtm" "sha" "sse3" "sse4.1" "sse4.2" "ssse3" "vaes" "vpclmulqdq" "xsave" "xsavec"
    );
    #[cfg(target_arch = "aarch64")]
    let features = detect_features!(is_aarch64_feature_detected:
        "aes" "bf16" "crc" "dotprod" "fhm" "fp16" "i8mm" "lse" "rcpc" "rdm" "sha2" "sha3" "sve" "sve2"
    );
    features
        .into_iter()
        .filter(|(_, is_present)| *is_present)
        .map(|(name, _)| name.to_owned())
        .collect()
}

//! Validates and downscales images for a model. A model API may reject a whole conversation because
//! one image is corrupt or too large.

use std::error::Error;
use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use cellblock_manager::output::Bundle;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use serde::Serialize;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

pub(super) const MAX_IMAGE_COUNT: usize = 8;
const MAX_SIDE_PIXELS: u32 = 1568;
/// Divided among a response's images. With base64 and text, the response stays under 1 MiB.
const MAX_TOTAL_IMAGE_BYTES: usize = 640 << 10;
const MAX_DECODED_BYTES: u64 = 256 << 20;
const JPEG_QUALITY: u8 = 85;
const FORMATS: [ImageFormat; 2] = [ImageFormat::Png, ImageFormat::Jpeg];

/// Bounds memory use: a small file can decode to `MAX_DECODED_BYTES`.
static DECODER_PERMITS: Semaphore = Semaphore::const_new(2);

type ImageError = Box<dyn Error>;

#[derive(Serialize, ToSchema)]
#[schema(as = ToolImage)]
pub(crate) struct Image {
    /// `image/png` or `image/jpeg`.
    pub(crate) mime_type: &'static str,
    /// Base64.
    pub(crate) data: String,
}

pub(super) enum Source {
    Displayed(Bundle, ImageFormat),
    Bytes(Vec<u8>),
}

impl Source {
    pub(super) fn from_bundle(bundle: &Bundle) -> Option<Self> {
        let is_present = |format: &ImageFormat| bundle.get(format.to_mime_type()).is_some();
        let format = FORMATS.into_iter().find(is_present)?;
        Some(Self::Displayed(bundle.clone(), format))
    }

    fn into_bytes(self) -> Result<Vec<u8>, ImageError> {
        match self {
            Self::Displayed(bundle, format) => {
                let text = bundle.text(format.to_mime_type()).unwrap_or_default();
                Ok(BASE64_STANDARD.decode(text)?)
            }
            Self::Bytes(bytes) => Ok(bytes),
        }
    }
}

pub(super) fn is_image(start: &[u8]) -> bool {
    image::guess_format(start).is_ok_and(|format| FORMATS.contains(&format))
}

/// Prepares the images of one response. An error is the reason why that image is omitted.
pub(super) async fn prepare_images(sources: Vec<Source>) -> Vec<Result<Image, String>> {
    let (count, mut prepared) = (sources.len(), Vec::new());
    for source in sources {
        let permit = DECODER_PERMITS.acquire().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let prepared = prepare_image(source, MAX_TOTAL_IMAGE_BYTES / count);
            prepared.map_err(|error| format!("{:.200}", error.to_string()))
        });
        let map_join_error = |_| Err("it cannot be decoded".to_owned());
        prepared.push(task.await.unwrap_or_else(map_join_error));
    }
    prepared
}

fn prepare_image(source: Source, max_bytes: usize) -> Result<Image, ImageError> {
    let bytes = source.into_bytes()?;
    let format = image::guess_format(&bytes)?;
    let mut decoded = decode_image(&bytes, format)?;
    let mut side = decoded.width().max(decoded.height());
    if side <= MAX_SIDE_PIXELS && bytes.len() <= max_bytes {
        return Ok(Image::new(format, &bytes));
    }
    side = side.min(MAX_SIDE_PIXELS);
    loop {
        decoded = decoded.thumbnail(side, side);
        let (pixels, mut encoded) = (composite_on_white(&decoded), Vec::new());
        if format == ImageFormat::Png {
            let (compression, filter) = (CompressionType::Default, FilterType::Up);
            pixels.write_with_encoder(PngEncoder::new_with_quality(
                &mut encoded,
                compression,
                filter,
            ))?;
            if encoded.len() <= max_bytes {
                return Ok(Image::new(ImageFormat::Png, &encoded));
            }
            encoded.clear();
        }
        pixels.write_with_encoder(JpegEncoder::new_with_quality(&mut encoded, JPEG_QUALITY))?;
        if encoded.len() <= max_bytes {
            return Ok(Image::new(ImageFormat::Jpeg, &encoded));
        }
        side = side * 2 / 3;
    }
}

fn decode_image(bytes: &[u8], format: ImageFormat) -> Result<DynamicImage, ImageError> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    if decoder.total_bytes() > MAX_DECODED_BYTES {
        let (width, height) = decoder.dimensions();
        return Err(format!(
            "{width}x{height} pixels decode to more than {MAX_DECODED_BYTES} bytes"
        )
        .into());
    }
    let orientation = decoder.orientation()?;
    let mut decoded = DynamicImage::from_decoder(decoder)?;
    decoded.apply_orientation(orientation);
    Ok(decoded)
}

/// Dropping the alpha channel would leave a transparent chart black on black.
fn composite_on_white(decoded: &DynamicImage) -> RgbImage {
    let pixels = decoded.to_rgba8();
    RgbImage::from_fn(pixels.width(), pixels.height(), |x, y| {
        let [red, green, blue, alpha] = pixels.get_pixel(x, y).0.map(u16::from);
        Rgb([red, green, blue].map(|channel| (255 - (255 - channel) * alpha / 255) as u8))
    })
}

impl Image {
    fn new(format: ImageFormat, bytes: &[u8]) -> Self {
        Self {
            mime_type: format.to_mime_type(),
            data: BASE64_STANDARD.encode(bytes),
        }
    }
}

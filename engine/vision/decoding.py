"""An image file's bytes, as the pixels that a person would see."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 64_000_000

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"


def decode(data: bytes) -> Image.Image:
    """Upright, in RGB, and on white where it was transparent. Raises ValueError."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"this is not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"the image is broken: {error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # converting would clip 16 bits, and not scale them
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")

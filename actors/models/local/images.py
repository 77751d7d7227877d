"""Makes a client's image safe and affordable for a vision model on a CPU."""

import base64
import io
import json
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_EDGE = 1024
MAX_PIXELS = 64_000_000
# Some models' preprocessors divide by a side's number of patches, or refuse extreme shapes.
_MIN_EDGE = 32
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PREPROCESSOR = "preprocessor_config.json"


def takes_images(folder: Path) -> bool:
    config = json.loads((folder / "config.json").read_bytes())
    has_processor = any(folder.glob("*processor_config.json"))
    return has_processor and not {"vision_config", "img_processor"}.isdisjoint(config)


def without_enlarging(folder: Path, scratch: Path) -> Path:
    """The model's folder, or a copy made of links in `scratch` that leaves an image its size.

    SmolVLM's own settings enlarge any image to 17 tiles, and a CPU takes seconds for each.
    """
    path = folder / _PREPROCESSOR
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if settings.get("image_processor_type") not in (
        "Idefics3ImageProcessor",
        "SmolVLMImageProcessor",
    ):
        return folder
    for file in folder.iterdir():
        if file != path:
            (scratch / file.name).symlink_to(file)
    (scratch / _PREPROCESSOR).write_text(json.dumps(settings | {"do_resize": False}))
    return scratch


def normalized(encoded: str) -> str:
    """An image in base64 as the data URL of an upright, opaque PNG. Raises ValueError."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image = _eight_bit(ImageOps.exif_transpose(opened)).convert("RGBA")
    except UnidentifiedImageError as error:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF") from error
    except Exception as error:  # Decoders raise many kinds.
        raise ValueError(str(error)) from error
    image.thumbnail((MAX_EDGE, MAX_EDGE))
    page = Image.new("RGB", (max(image.width, _MIN_EDGE), max(image.height, _MIN_EDGE)), "white")
    page.paste(image, mask=image)
    png = io.BytesIO()
    _with_width_marked(page).save(png, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white."""
    return image.point(lambda value: value / 257) if image.mode == "I;16" else image


def _with_width_marked(image: Image.Image) -> Image.Image:
    """Puts the width in the lowest bits of the first pixels.

    mistral.rs caches an image by its pixels alone, so would take a wide one for a tall one.
    """
    pixels = bytearray(image.tobytes())
    for bit in range(MAX_EDGE.bit_length()):
        pixels[bit] = pixels[bit] & ~1 | image.width >> bit & 1
    return Image.frombytes("RGB", image.size, bytes(pixels))

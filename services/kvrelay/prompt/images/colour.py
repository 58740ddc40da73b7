"""From whatever a file holds to what a model was trained on: 8-bit sRGB, on white."""

import io
import itertools
from contextlib import suppress

from PIL import ExifTags, ImageCms
from PIL import Image as Pillow

# The mode of the pixels that a profile describes, by its colour space.
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(image: Pillow.Image) -> Pillow.Image:
    """A profile that is damaged, or is for another kind of pixel, is ignored."""
    profile = image.info.get("icc_profile")
    image = _on_white(_to_8_bits(image) if image.mode.startswith(("I", "F")) else image)
    if profile:
        with suppress(OSError, TypeError, ValueError, ImageCms.PyCMSError):
            image = _apply(ImageCms.ImageCmsProfile(io.BytesIO(profile)), image)
    return _in_mode(image, "RGB")


def _apply(source: ImageCms.ImageCmsProfile, image: Pillow.Image) -> Pillow.Image:
    if _PROFILE_MODES.get(source.profile.xcolor_space) != image.mode:
        return image
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
    return image if image.mode == "RGB" and _only_rounds(transform) else transform.apply(image)


def _only_rounds(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is one of the many that describe sRGB, which its name does not tell."""
    colours = bytes(itertools.chain(*itertools.product((0, 32, 96, 160, 255), repeat=3)))
    changed = transform.apply(Pillow.frombytes("RGB", (len(colours) // 3, 1), colours)).tobytes()
    return all(abs(ours - theirs) <= 2 for ours, theirs in zip(colours, changed, strict=True))


def _on_white(image: Pillow.Image) -> Pillow.Image:
    """Opaque, in one of the modes that profiles describe."""
    mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        clear, image = image, Pillow.new("RGB", image.size)
        # In strips, since compositing takes three more copies of what it is given.
        for top in range(0, image.height, 256):
            strip = clear.crop((0, top, image.width, min(top + 256, image.height))).convert("RGBA")
            white = Pillow.new("RGBA", strip.size, "white")
            image.paste(Pillow.alpha_composite(white, strip), (0, top))
    return _in_mode(image, mode)


def _in_mode(image: Pillow.Image, mode: str) -> Pillow.Image:
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Pillow.Image) -> Pillow.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    import numpy as np  # here, since it doubles what a decoding process takes to start

    stored = np.asarray(image)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        white = 2.0**bits - 1
    else:
        # 32-bit files do not say what white is: take the smallest usual range that fits.
        peak = float(values.max())
        white = next((top for top in (1.0, 255.0, 65535.0) if peak <= top), peak)
    values *= 255 / white
    grey = values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Pillow.fromarray(grey)

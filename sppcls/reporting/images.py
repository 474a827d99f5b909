"""The annotated images that `sppcls predict` writes with its predictions."""

from pathlib import Path

from PIL import Image

MAX_OUTPUT_SHORT_SIDE = 1080  # maximum short side of a written image, in pixels


def save_image(image: Image.Image, target: Path) -> None:
    """Save `image` as JPEG at `target`. Another suffix is kept before ".jpg", so a.png and a.jpg do not collide."""
    target.parent.mkdir(parents=True, exist_ok=True)
    image.save(target if target.suffix == ".jpg" else target.with_name(f"{target.name}.jpg"), quality=90)

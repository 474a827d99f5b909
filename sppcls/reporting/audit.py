"""An audit's findings, for audit.json, report.html and the terminal."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from sppcls.data.split import Split
from sppcls.reporting import html
from sppcls.runtime.console import escape_line

MAX_IMAGES = 120  # per section; audit.json lists all of them
MAX_CLUSTER_IMAGES = 6  # per cluster of near-duplicates
THUMBNAIL_SIZE = 200  # pixels
MAX_PRINTED = 5  # suspected label errors in the terminal


class Suspect(NamedTuple):
    """A suspected label error."""

    image: int
    label: str
    suggested: str
    score: float


@dataclass(frozen=True)
class AuditReport:
    """Images are indices into `split`."""

    split: Split
    suspects: list[Suspect]
    copies: list[list[int]]  # clusters of near-duplicates
    outliers: list[tuple[int, float]]  # with their outlier scores

    def to_dict(self) -> dict[str, Any]:
        """Return the content of audit.json."""

        def get_path(image: int) -> str:
            return str(self.split.get_path(image))

        return {
            "suspects": [
                {"path": get_path(image), "label": label, "suggested": suggested, "score": score}
                for image, label, suggested, score in self.suspects
            ],
            "copies": [list(map(get_path, images)) for images in self.copies],
            "outliers": [{"path": get_path(image), "score": score} for image, score in self.outliers],
        }

    def format_headline(self) -> str:
        """Return a sentence with the count of each kind of finding."""
        return (
            f"Among {len(self.split):,} images: {len(self.suspects):,} suspected label errors, "
            f"{len(self.copies):,} clusters of near-duplicates and {len(self.outliers):,} outliers."
        )

    def render_text(self) -> str:
        """Return the headline and the most likely label errors, for the terminal."""
        printed = self.suspects[:MAX_PRINTED]
        lines = [f"{self.get_file(x.image)}: labeled {x.label}, but predicted as {x.suggested}" for x in printed]
        return "\n".join(["", self.format_headline(), *map(escape_line, lines)])

    def render_html(self) -> str:
        """Return report.html."""
        return html.render(
            "audit.html.jinja", title="audit", report=self, limit=MAX_IMAGES, cluster_limit=MAX_CLUSTER_IMAGES
        )

    def get_file(self, image: int) -> str:
        """Return the path of `image`, relative to the data root."""
        return self.split.samples[image].file

    def format_labels(self, image: int) -> str:
        """Return the labels of `image`, joined by semicolons."""
        return "; ".join(annotation.label for annotation in self.split.samples[image].annotations)

    def load_thumbnail(self, image: int) -> Image.Image:
        """Return `image`, downscaled from the image cache."""
        thumbnail = Image.fromarray(self.split.image_cache.read_cached(self.split.rows[image]))
        thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        return thumbnail

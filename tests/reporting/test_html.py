import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from sppcls.data.annotations.records import Annotation, Sample
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.split import Split
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from sppcls.tasks.classification.report import ClassificationReport
from sppcls.tasks.classification.single_label import SingleLabelTask
from sppcls.tasks.classification.task import TopKPredictions

MARKUP_NAME = '"><script>alert(1)<\\script> & {{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def images(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in sources]


def build_report(tmp_path, class_count, center=(1, 1, 2), full=(0, 1, 0)):
    """Return a report on three images of classes 0, 1 and 2 of `class_count`, with the given predictions per view."""
    files = ["a&amp;'.png", "b.png", "c.png"]
    for file in files:
        Image.new("RGB", (256, 128), "blue").save(tmp_path / file)
    classes = (MARKUP_NAME, *(f"class {i}" for i in range(1, class_count)))
    samples = [Sample(file, (Annotation(label),)) for file, label in zip(files, classes, strict=False)]
    split, task = (
        Split.from_rows(ImageCacheBuilder(tmp_path / "cache", 128).open(tmp_path, files, None), range(3), samples),
        SingleLabelTask(classes),
    )
    predictions = {
        view: TopKPredictions(np.array(predicted)[:, None], np.full((3, 1), 0.9), np.ones(3))
        for view, predicted in (("center", center), ("full", full))
    }
    spec = ClassifierSpec("paper", "zf", classes, (1,), crop_size=112, short_side=128)
    return ClassificationReport(
        task.compute_view_metrics(predictions, np.arange(3)), {"val": split}, {"val": predictions}, SPPNet(spec)
    )


@pytest.mark.parametrize("class_count", [3, 1000])
def test_names_are_escaped_and_the_page_is_self_contained(tmp_path, class_count):
    source = build_report(tmp_path, class_count).render_html()
    page = Page(source)
    assert MARKUP_NAME in page.text and "a&amp;'.png" in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags} and "http:" not in source
    assert len(source) < 50_000


def test_an_image_misclassified_only_as_a_crop_has_the_crop_outlined(tmp_path):
    error, heat_map, outlined = Page(build_report(tmp_path, 3).render_html()).images()
    rows, columns = np.nonzero(np.asarray(outlined)[..., 0] > 128)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([72, 8, 184, 120], abs=2)
    assert np.asarray(error)[..., 0].max() < 20 and heat_map.size == error.size


def test_a_large_confusion_matrix_is_an_image_with_one_pixel_per_pair(tmp_path):
    matrix = np.asarray(Page(build_report(tmp_path, 1000).render_html()).images()[2])
    assert np.argwhere((matrix < 255).any(axis=2)).tolist() == [[0, 0], [1, 1], [2, 0]]


def test_curves_mark_each_epochs_size(trained):
    text = Page((trained / "report.html").read_text(encoding="utf-8")).text
    assert text.count("Epoch 4: 48 px") == text.count("Epoch 5: 64 px") == 2


def test_a_constant_prediction_is_flagged_as_no_better_than_the_baseline(tmp_path):
    assert "no better than that of always predicting" in build_report(tmp_path, 3, (0, 0, 0), (0, 0, 0)).render_text()
    assert "no better than that of always predicting" not in build_report(tmp_path, 3).render_text()

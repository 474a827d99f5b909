import functools

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from sppcls.data.quality.flip_check import (
    CANDIDATE_PAIR_COUNT,
    MAX_CLASS_SIZE,
    MAX_SAMPLED_IMAGES,
    find_flip_sensitive_classes,
)


def draw_background(random):
    return Image.fromarray(random.integers(0, 128, (6, 6, 3), np.uint8)).resize((80, 80), Image.BICUBIC)


def draw_glyph(name, random):
    image, font = draw_background(random), ImageFont.load_default(int(random.integers(36, 56)))
    ImageDraw.Draw(image).text(tuple(random.uniform(28, 52, 2)), name, "white", font, "mm")
    return ImageOps.invert(image) if random.random() < 0.5 else image


def draw_dot(side, random):
    image = draw_background(random)
    ImageDraw.Draw(image).circle((random.uniform(10, 30) + 40 * (side == "R"), random.uniform(10, 70)), 8, "white")
    return image


def draw_stripes(slant, random):
    y, x = np.mgrid[:80, :80]
    phase = (x + y * random.uniform(0.6, 1.5) * (1 if slant == "/" else -1)) * random.uniform(0.3, 0.8)
    return Image.fromarray(
        (draw_background(random) + 40 * (1 + np.sin(phase + random.uniform(0, 6)))[..., None]).astype("u1")
    )


def make_dataset(draw, names, count, seed=0):
    random = np.random.default_rng(seed)
    images = [np.asarray(draw(name, random)) for name in names for _ in range(count)]
    return images.__getitem__, np.eye(len(names), dtype=bool).repeat(count, 0)


@pytest.mark.parametrize(
    ("draw", "names"), [(draw_glyph, "<>"), (draw_glyph, "bd"), (draw_dot, "LR"), (draw_stripes, "/\\")]
)
@pytest.mark.parametrize("count", [20, 100])
def test_classes_that_mirror_each_other_are_found(draw, names, count):
    assert find_flip_sensitive_classes(*make_dataset(draw, names, count)) == (0, 1)


def test_large_classes_with_a_set_number_of_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # every command sets one
    assert find_flip_sensitive_classes(*make_dataset(draw_dot, "LR", MAX_CLASS_SIZE)) == (0, 1)


def test_the_two_of_ten_classes_that_swap_are_reported():
    assert find_flip_sensitive_classes(*make_dataset(draw_glyph, "acpefhkqrx", 25)) == (2, 7)


def test_an_image_may_have_several_labels():
    read_pixels, labels = make_dataset(draw_glyph, "<>", 40)
    others = np.random.default_rng(0).random((80, 3)) < 0.5
    assert find_flip_sensitive_classes(read_pixels, np.hstack([others, labels])) == (3, 4)


@pytest.mark.parametrize("names", ["OH", "EFJKLP47"])
def test_symmetric_classes_and_classes_with_a_usual_orientation_keep_their_flips(names):
    assert not find_flip_sensitive_classes(*make_dataset(draw_glyph, names, 30))


@pytest.mark.parametrize("count", [1, 6, 10, 25])
def test_random_labels_keep_their_flips(count):
    read_pixels, labels = make_dataset(draw_glyph, "<>", 200)
    for seed in range(6):
        rows = np.random.default_rng(seed).permutation(400)
        assert not find_flip_sensitive_classes(
            lambda i, rows=rows: read_pixels(rows[i]), labels[200 - count : 200 + count]
        )


def test_blank_images_and_a_single_class_keep_their_flips():
    labels = np.eye(2, dtype=bool).repeat(20, 0)
    assert not find_flip_sensitive_classes(lambda _: np.zeros((1, 1, 3), np.uint8), labels)
    assert not find_flip_sensitive_classes(make_dataset(draw_glyph, "<", 40)[0], np.ones((40, 1), bool))


def test_few_images_are_read_and_global_random_state_is_untouched():
    read_pixels, _ = make_dataset(draw_glyph, "O", 97)
    read_rows, numpy_state, torch_state = [], np.random.get_state()[1].copy(), torch.get_rng_state()
    labels = np.eye(1000, dtype=bool).repeat(20, 0)
    assert not find_flip_sensitive_classes(lambda row: read_rows.append(row) or read_pixels(row % 97), labels)
    assert len(read_rows) == len(set(read_rows)) <= MAX_SAMPLED_IMAGES + 2 * CANDIDATE_PAIR_COUNT * MAX_CLASS_SIZE
    assert np.array_equal(np.random.get_state()[1], numpy_state) and torch.equal(torch.get_rng_state(), torch_state)

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from sppcls.data.quality.near_duplicates import find_connected_components, find_near_duplicates
from sppcls.data.quality.perceptual_hash import SIGNATURE_BYTES, compute_perceptual_hash
from tests.data.helpers import EDITS, compress_jpeg, draw_scene, rotate_image


def compute_hashes(images):
    return np.stack([compute_perceptual_hash(np.asarray(image)) for image in images])


def find_components(signatures):
    """Return the indices of each connected component of several images."""
    first, second = find_near_duplicates(signatures)
    components = find_connected_components(first, second, len(signatures))
    return sorted(np.flatnonzero(components == label).tolist() for label in np.flatnonzero(np.bincount(components) > 1))


def draw_conveyor_frames(count, travel):
    """One background, with four kinds of small part in turn, within `travel` pixels of the middle."""
    random, frames = np.random.default_rng(0), []
    for index in range(count):
        frame, center = draw_scene(0), random.uniform(-travel, travel, 2) + np.array([64, 48])
        corners, angle, shade = 3 + index % 4, random.uniform(0, 360), int(random.integers(190, 256))
        ImageDraw.Draw(frame).regular_polygon((*center, random.uniform(5, 8)), corners, angle, (shade,) * 3)
        frames.append(Image.fromarray((frame + random.normal(0, 2, (96, 128, 3))).clip(0, 255).astype(np.uint8)))
    return frames


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_duplicate_is_found(name):
    edit = EDITS[name]
    originals = [draw_scene(seed) for seed in range(15)]
    first, second = find_near_duplicates(compute_hashes([*originals, *map(edit, originals)]))
    assert (first.tolist(), second.tolist()) == (list(range(15)), list(range(15, 30)))


def test_duplicates_ten_degrees_apart_are_found_without_their_original():
    images = [rotate_image(draw_scene(seed), *edit) for seed in range(20) for edit in ((5, 0.85), (-5, 1.15))]
    assert find_components(compute_hashes(images)) == [[index, index + 1] for index in range(0, 40, 2)]


def test_a_component_larger_than_the_neighbor_count_stays_connected():
    images = [rotate_image(draw_scene(seed), angle) for seed in range(2) for angle in np.linspace(-5, 5, 40)]
    assert find_components(compute_hashes(images)) == [list(range(40)), list(range(40, 80))]


@pytest.mark.parametrize("count", [10, 60])
def test_parts_on_a_conveyor_are_not_merged(count):
    assert find_components(compute_hashes(draw_conveyor_frames(count, 35))) == []


def test_different_parts_in_one_fixture_are_not_merged():
    first, second = find_near_duplicates(compute_hashes(draw_conveyor_frames(60, 0)))
    # By chance, two frames may show one kind of part at nearly one size, angle and shade.
    assert len(first) <= 2 and np.array_equal(first % 4, second % 4)


def test_rotated_conveyor_frames_do_not_chain_into_one_component():
    frames = [
        rotate_image(frame, angle)
        for frame, angle in zip(draw_conveyor_frames(120, 0), np.linspace(-5, 5, 120), strict=True)
    ]
    assert max(map(len, find_components(compute_hashes(frames))), default=0) <= 50


def test_pages_of_one_form_are_not_merged():
    random, pages = np.random.default_rng(0), []
    for _ in range(40):
        pages.append(Image.new("RGB", (150, 200), "white"))
        canvas = ImageDraw.Draw(pages[-1])
        canvas.rectangle((12, 12, 138, 30), "navy")
        for top in range(40, 185, 12):
            canvas.text((12, top), "".join(random.choice(list("abcdeilmnorstw   "), 24)), "black")
    assert find_components(compute_hashes(pages)) == []


def test_discs_on_a_plain_background_are_merged_only_if_they_coincide():
    images = [Image.new("RGB", (96, 96)) for _ in range(12)]
    for index, image in enumerate(images):
        ImageDraw.Draw(image).circle((35 + index, 40), 18 + index, "white")
    assert find_components(compute_hashes([*images, compress_jpeg(images[3], 90)])) == [[3, 12]]


def test_noise_and_blank_images_are_merged_only_if_identical():
    random = np.random.default_rng(0)
    noise = [random.integers(0, 256, (64, 80, 3), np.uint8) for _ in range(30)]
    blanks = [np.full((side, side, 3), level, np.uint8) for side in (1, 64) for level in range(0, 256, 17)]
    assert find_components(compute_hashes([*noise, *blanks, noise[0], blanks[0]])) == [[0, 62], [30, 63]]


def test_identical_images_take_one_pair_each():
    first, second = find_near_duplicates(compute_hashes([draw_scene(0)]).repeat(20_000, 0))
    assert not first.any() and second.tolist() == list(range(1, 20_000))


def test_the_index_finds_duplicates_among_thousands_in_any_order():
    originals = [draw_scene(seed, (48, 48)) for seed in range(2200)]
    signatures = compute_hashes([*originals, *(ImageOps.mirror(compress_jpeg(image, 90)) for image in originals[:100])])
    expected = [[index, 2200 + index] for index in range(100)]
    assert find_components(signatures) == expected
    order = np.random.default_rng(0).permutation(len(signatures))
    assert sorted(sorted(order[group].tolist()) for group in find_components(signatures[order])) == expected


def test_empty_and_single_inputs():
    none, one = np.empty((0, SIGNATURE_BYTES), np.uint8), compute_hashes([draw_scene(0)])
    assert len(find_near_duplicates(none).first) == len(find_near_duplicates(one).first) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (512, 700)])
def test_any_shape_and_memory_layout_has_a_small_signature(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    result = compute_perceptual_hash(pixels)
    assert result.shape == (SIGNATURE_BYTES,) and result.dtype == np.uint8 and SIGNATURE_BYTES <= 256
    assert np.array_equal(compute_perceptual_hash(np.asfortranarray(pixels)), result)

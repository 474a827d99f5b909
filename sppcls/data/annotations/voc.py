"""PASCAL VOC's boxes: one XML file for each image, in a separate directory or beside the images."""

from collections import defaultdict
from pathlib import PurePosixPath, PureWindowsPath
from xml.etree import ElementTree

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.matching import get_parent, strip_image_suffix
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, get_enclosing_box, normalize_class_name
from sppcls.data.annotations.splits import WHOLE, find_split_word, parse_split_name
from sppcls.data.options import AnnotationKind
from sppcls.data.sources.base import SourceFile
from sppcls.errors import UserError


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the boxes in the XML files of `source`, or None if it has none."""
    by_directory: dict[str, list[str]] = defaultdict(list)
    for file in source.list_files(".xml") if not source.is_annotation_file else []:
        by_directory[get_parent(file)].append(file)
    # If no XML file of a directory is named after an image, they are unrelated, unless it is called "annotations".
    described = {
        directory: files
        for directory, files in by_directory.items()
        if PurePosixPath(directory).name.lower() == "annotations" or any(source.index.has_name(f[:-4]) for f in files)
    }
    if not described:
        return None
    manifest = DatasetManifest(AnnotationKind.BOXES, unlisted="it has no XML file, or no list names it")
    samples = {file: x for files in described.values() for file, x in _read_directory(source, files).items()}
    lists = {split: file for file in list_split_files(source) if (split := parse_split_name(PurePosixPath(file).stem))}
    members = {split: names for split, file in lists.items() if (names := _read_split_list(source, file, samples))}
    if not members:
        members = defaultdict(list)
        for file in samples:
            members[find_split_word(get_parent(file)) or WHOLE].append(file)
        _record_unlabeled_images(source, samples, members, manifest)
    for split, files in members.items():
        for file in files:
            if isinstance(sample := samples.get(file, "it is listed, but has no XML file"), Sample):
                manifest.splits[split].append(sample)
            else:
                manifest.missing[split][file] = sample
    return manifest


def list_split_files(source: DatasetDirectory) -> list[str]:
    """Return the text files in ImageSets/Main of `source`."""
    return [file for file in source.list_files(".txt", depth=2) if file.lower().startswith("imagesets/main/")]


def _read_split_list(source: DatasetDirectory, file: str, samples: dict[str, Sample | str]) -> list[str]:
    """Return the XML file for each line of the list `file`, or the line itself if it matches none."""
    by_name = {key: xml for xml in samples for key in (PurePosixPath(xml).stem, xml[:-4].partition("/")[2])}
    names = [
        by_name.get(line)
        or by_name.get(strip_image_suffix(line))
        or by_name.get(strip_image_suffix(PureWindowsPath(line).name), line)
        for line in filter(None, source.read_lines(file))
    ]
    if names and not samples.keys() & names:
        raise UserError(f"{source.root / file} names none of the XML files. It needs one image's name a line.")
    return list(dict.fromkeys(names))


def _record_unlabeled_images(
    source: DatasetDirectory, samples: dict[str, Sample | str], members: dict[str, list[str]], manifest: DatasetManifest
) -> None:
    """Add images without an XML file to `manifest.missing`. They may show objects, so they are no negatives."""
    described = {
        x.file: split for split, files in members.items() for f in files if isinstance(x := samples[f], Sample)
    }
    splits = {get_parent(file): split for file, split in described.items()}
    for file in source.images:
        if file not in described and get_parent(file) in splits:
            manifest.missing[splits[get_parent(file)]][file] = "it has no XML file"


def _read_directory(source: DatasetDirectory, files: list[str]) -> dict[str, Sample | str]:
    """Return the sample of each of the XML `files`, or the reason why it has none."""
    parsed = {file: _parse(source.get_file(file)) for file in files}
    stems, names = {PurePosixPath(file).stem for file in files}, []
    for file, (stated_name, _, _) in parsed.items():
        # The XML file's own name comes first: `filename` goes stale when files are renamed or copied.
        stem = PurePosixPath(file).stem
        is_renamed = strip_image_suffix(stated_name) not in stems and not source.index.has_name(file[:-4])
        name = stated_name if is_renamed or strip_image_suffix(stated_name) == stem else stem
        names.append(f"{get_parent(file)}/{name}".lstrip("/"))
    matches = source.index.match(names, files[0], find_split_word(get_parent(files[0])))
    return {
        file: Sample(image, annotations, f"{get_parent(image)}/".lstrip("/"), file, size)
        if isinstance(image, str)
        else f"it describes an image, but {image.reason}"
        for (file, (_, size, annotations)), image in zip(parsed.items(), matches, strict=True)
    }


def _parse(file: SourceFile) -> tuple[str, tuple[float, float] | None, tuple[Annotation, ...]]:
    """Return the file name and the (height, width) that the XML `file` states, and its objects."""
    try:
        root = ElementTree.fromstring(file.read_bytes())
        if root.tag != "annotation":
            raise ValueError(f"its outer element is <{root.tag}>, not <annotation>")
        annotations = tuple(map(_parse_object, root.findall("object")))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not a valid VOC annotation: {error}. Fix or remove it.") from error
    try:
        size = (float(_get_text(root, "size/height")), float(_get_text(root, "size/width")))
    except ValueError:  # the decoded size is used
        size = None
    return PureWindowsPath(root.findtext("filename", "").strip()).name, size, annotations


def _parse_object(element: ElementTree.Element) -> Annotation:
    x1, y1, x2, y2 = (float(_get_text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax"))
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    rotation = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    # Pixels are 1-based and inclusive. Equal ends are an accidental click, so such a box stays empty.
    box = get_enclosing_box((x1 - (x1 < x2), y1 - (y1 < y2), x2, y2), rotation)
    return Annotation(normalize_class_name(_get_text(element, "name")), box, difficult)


def _get_text(element: ElementTree.Element, path: str) -> str:
    if not (text := element.findtext(path, "").strip()):
        raise ValueError(f"an <{element.tag}> has no <{path}>")
    return text

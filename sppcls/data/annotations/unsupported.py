"""Errors that name annotation formats which are recognized, but not read."""

import re

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.sheets import Table
from sppcls.errors import UserError, format_truncated_list

_CONVERSION = "Convert the boxes to COCO JSON, PASCAL VOC or YOLO for `sppcls train-detector`."
_BOX_HEADER = re.compile("b?box(es)?|bounding[ _]?box(es)?", re.I)


def find_box_columns(table: Table) -> list[int]:
    """Return the coordinate columns of `table` if it has one row for each box, and else an empty list."""
    if table.is_joined or len(table.files) == sum(isinstance(match, str) for match in table.matches):
        return []
    by_image = table.rows.groupby(table.image_column)
    varying = [column for column in table.value_columns if by_image[column].nunique().max() > 1]
    named = [column for column in varying if _BOX_HEADER.fullmatch(table.header.get(column, ""))]
    many_valued = (column for column in varying if table.rows[column].nunique() > 3)
    numeric = [column for column in many_valued if table.rows[column].str.fullmatch(r"[-+\d.e]*").all()]
    return named or (numeric if len(numeric) >= 4 else [])


def reject_box_table(table: Table) -> None:
    """Raise UserError if `table` has one row for each box."""
    if box_columns := find_box_columns(table):
        raise UserError(
            f"{table.file} is a table of bounding boxes (columns "
            f"{format_truncated_list(map(table.get_title, box_columns))}), and box "
            f"tables are not supported. {_CONVERSION} To classify whole images by the classes of their boxes, set "
            "data.task=multi_label."
        )


def reject_labelme(source: DatasetDirectory) -> None:
    """Raise UserError if the images of `source` have LabelMe's JSON files."""
    sidecars = (file for file in source.list_files(".json") if source.index.has_name(file.removesuffix(".json")))
    file = next(sidecars, None)
    if file and all(key in source.get_file(file).read_text(strict=False) for key in ('"shapes"', '"imagePath"')):
        raise UserError(f"{source.root / file} is in the LabelMe format, which is not supported. {_CONVERSION}")

name: folder  # folder (your data, or the demo) or imagenette; set by data=NAME
root: null  # the directory of images and labels; unset: the built-in synthetic demo
labels: null  # a label table, or a list of them; false: use class directories; unset: search the root for a table
image_column: null  # header or 0-based index of the image column; needed only if the table is ambiguous
label_columns: null  # headers or 0-based indices of the label columns; several 0/1 columns mean multi-label
label_separator: null  # delimiter between labels in a cell, or none; unset: inferred from the cells
label_pattern: null  # a regular expression on paths, whose first group is the label
task: null  # a registered task, such as single_label or multi_label; unset: inferred, with an error if ambiguous
splits: null  # {train: A, val: B, test: C} if directories or a column use other names; {}: ignore predefined splits
empty_images: auto  # images with no boxes or a blank multi-label row: background or skip; auto: an error if there are many
screen: true  # exclude segmentation masks, near-duplicates of training images, and duplicates with conflicting labels
max_skipped: 0.2  # maximum fraction of a split that may be missing or unreadable
store: auto  # image cache format: auto, raw, jpeg, or files (read the originals)

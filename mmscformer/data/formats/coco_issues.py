"""Issues in COCO records, and their remedies. Other formats are checked as COCO records too."""

from ..classes import MAX_CLASSES
from ..validation import Issue, Severity, describe_option

NOTE, RECORD, FATAL = Severity.NOTE, Severity.RECORD, Severity.FATAL

# The file
NOT_JSON = Issue(
    FATAL,
    "not complete JSON, or malformed",
    "Export or copy it again. For YOLO, VOC or LabelMe, give init the export as --data.",
)
TOO_DEEP = Issue(FATAL, "JSON nested far deeper than COCO's five levels", "Export it as COCO.")
NOT_UNICODE = Issue(FATAL, "not UTF-8 text", "Give the JSON file itself, saved as UTF-8.")
NOT_COCO = Issue(FATAL, "not a COCO file", "Export the labels in COCO format.")
NO_FILE = Issue(FATAL, "a file or folder cannot be read", "Check the path.")
NO_OBJECTS = Issue(FATAL, "no usable objects", "Check that the export includes the labels.")

# Categories
BAD_CATEGORY = Issue(FATAL, "categories without an id or a name", "Give each one both.")
CATEGORY_CLASH = Issue(FATAL, "one category id has several names", "Give each its own id.")
CATEGORY_REPEATED = Issue(NOTE, "categories are listed more than once", "Each is one class.")
CATEGORY_DUMMY = Issue(NOTE, "unused placeholder categories", "They are not classes.")
UNKNOWN_CATEGORY = Issue(RECORD, "annotations of an undeclared category", "Add it to 'categories'.")
OTHER_CLASS = Issue(
    FATAL,
    "objects of categories that are not among the classes",
    "Names must match exactly. Add them to the classes, or treat them as background with "
    f"{describe_option('--skip-other-classes')}.",
)
OTHER_CLASS_SKIPPED = Issue(NOTE, "categories that are not among the classes", "They are ignored.")

# Images
BAD_IMAGE = Issue(FATAL, "images without an id or a file_name", "Give each one both.")
IMAGE_CLASH = Issue(FATAL, "one image id names several images", "Give each its own id.")
IMAGE_REPEATED = Issue(NOTE, "images are listed more than once", "Each is used once.")
SAME_FILE = Issue(
    RECORD,
    "several image entries point to one file",
    "Make each file_name a path below the image folder.",
)
MISSING_IMAGE = Issue(RECORD, "images are missing", "Check the image folder, or add them.")
AMBIGUOUS_IMAGE = Issue(
    RECORD, "file names that match several images", "Make each a path below the image folder."
)
PATH_REPAIRED = Issue(
    NOTE, "file names that do not exist as written", "Each was found by its name."
)
NO_SIZE = Issue(NOTE, "images without a width or height", "The sizes are read from the files.")
SIZE_MISMATCH = Issue(
    RECORD,
    "images whose size differs from the stated size",
    "Use the images that were labelled, or correct 'width' and 'height'.",
)

# Annotations
BAD_ANNOTATION = Issue(FATAL, "annotations that are not JSON objects", "Export the file again.")
UNKNOWN_IMAGE = Issue(RECORD, "annotations of an undeclared image", "Add it to 'images'.")
IDS_RENUMBERED = Issue(NOTE, "annotation ids are missing, repeated or 0", "The ids are not used.")
TEXT_NUMBERS = Issue(NOTE, "numbers written as text", "They are read as numbers.")
NO_AREA = Issue(NOTE, "annotations without an area", "It is computed from the shape.")
NO_CROWD_FLAG = Issue(NOTE, "annotations without iscrowd", "They are ordinary objects.")
BAD_CROWD_FLAG = Issue(RECORD, "iscrowd is neither 0 nor 1", "Correct it.")
_CROWD_REMEDY = f"If they are ordinary objects, use {describe_option('--crowd-as-objects')}."
ALL_CROWD = Issue(FATAL, "iscrowd=1 on every annotation, so nothing would be learnt", _CROWD_REMEDY)
MUCH_CROWD = Issue(
    NOTE, "over a quarter of the annotations are ignored, as iscrowd=1", _CROWD_REMEDY
)
BAD_BOX = Issue(RECORD, "boxes that are not four finite numbers", "Write [x, y, width, height].")
BOX_FROM_MASK = Issue(NOTE, "annotations without a box", "It is taken from the mask.")
BOX_BACKWARDS = Issue(NOTE, "boxes of negative width or height", "Their corners are swapped.")
BOX_OUTSIDE = Issue(RECORD, "objects outside their image", "Correct or remove them.")
BOX_MASK_MISMATCH = Issue(
    RECORD,
    "boxes that do not fit their masks",
    f"If the masks are right, use {describe_option('--boxes-from-masks')}.",
)
CORNER_BOXES = Issue(
    FATAL, "the boxes look like [x1, y1, x2, y2]", "Convert them to [x, y, width, height]."
)
UNDER_A_PIXEL = Issue(
    NOTE, "objects under a pixel wide or high", "They are scored, but not trained on."
)
ALL_UNDER_A_PIXEL = Issue(
    FATAL,
    "nearly every object is under a pixel wide or high",
    "Give coordinates in pixels, not 0 to 1.",
)
NO_MASK = Issue(RECORD, "annotations whose mask is missing", "Draw it, or use `init boxes`.")
NO_MASKS_AT_ALL = Issue(FATAL, "no masks, only boxes", "Use `init boxes`, or export the polygons.")
BAD_MASK = Issue(RECORD, "malformed masks", "Export them again.")
POLYGON_RESHAPED = Issue(
    NOTE, "polygons that are not a list of flat rings", "They are converted to that form."
)
STRAY_RING = Issue(NOTE, "stray rings of fewer than 3 points", "Those rings are dropped.")
SHORT_POLYGON = Issue(
    NOTE, "annotations whose only polygon has fewer than 3 points", "Those objects are left out."
)
CROWD_CLASS = Issue(NOTE, "classes with only iscrowd=1 regions, which are ignored", _CROWD_REMEDY)
BOX_MASK_MISMATCH_NOTE = Issue(
    NOTE, BOX_MASK_MISMATCH.summary, f"The boxes are used. {BOX_MASK_MISMATCH.remedy}"
)
BOX_ROTATED = Issue(NOTE, "boxes with a rotation attribute", "Their upright bounds are used.")
BOX_OUTSIDE_NOTE = Issue(NOTE, BOX_OUTSIDE.summary, "There are only a few, so they are left out.")
BOX_OVERHANGS = Issue(
    NOTE, "boxes that lie mostly outside their image", "They are used as they are; check them."
)
BOX_FAR_OUTSIDE = Issue(
    RECORD, "boxes with coordinates over ten times the image size", "Correct or remove them."
)
WRONG_AREA = Issue(
    NOTE,
    "areas that cannot be right for their objects",
    "They are computed from the shape, so nothing needs correcting.",
)
TWO_CORNERS = Issue(
    NOTE, "polygons of 2 points, which are their box's corners", "They are read as rectangles."
)
HOLE_CUT = Issue(
    NOTE, "polygons with a ring inside another", "Their `area` shows that it is a hole."
)
HOLE_FILLED = Issue(
    NOTE,
    "polygons with a ring inside another, which COCO's format fills",
    "If it is a hole, export run-length masks.",
)
TOO_MANY_CLASSES = Issue(FATAL, f"over {MAX_CLASSES:,} classes", "Merge or leave out some.")
UPRIGHT_LABELS = Issue(
    NOTE,
    "images with an EXIF rotation that state their stored size, but whose labels are upright",
    "They are read upright.",
)
UPRIGHT_BUT_IGNORED = Issue(
    FATAL, "the labels are for the upright images", "Leave --ignore-exif (ignore_exif) out."
)

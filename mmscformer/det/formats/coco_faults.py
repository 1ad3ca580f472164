"""Everything that can be wrong with a COCO file, and what settles it."""

from ...data.findings import Fault, Severity, switch

NOTE, RECORD, FATAL = Severity.NOTE, Severity.RECORD, Severity.FATAL

# The file
NOT_JSON = Fault(
    FATAL,
    "not complete JSON, or malformed",
    "Export or copy it again. For YOLO, VOC or LabelMe, give init the export as --data.",
)
TOO_DEEP = Fault(FATAL, "JSON nested far deeper than COCO's five levels", "Export it as COCO.")
NOT_UNICODE = Fault(FATAL, "not UTF-8 text", "Give the JSON file itself, saved as UTF-8.")
NOT_COCO = Fault(FATAL, "not a COCO file", "Export the labels in COCO format.")
NO_FILE = Fault(FATAL, "a file or folder cannot be read", "Check the path.")
NO_OBJECTS = Fault(FATAL, "no usable objects", "Check that the export includes the labels.")

# Categories
BAD_CATEGORY = Fault(FATAL, "categories without an id or a name", "Give each one both.")
CATEGORY_CLASH = Fault(FATAL, "one category id has several names", "Give each its own id.")
CATEGORY_REPEATED = Fault(NOTE, "categories are listed more than once", "Each is one class.")
CATEGORY_DUMMY = Fault(NOTE, "unused placeholder categories", "They are not classes.")
UNKNOWN_CATEGORY = Fault(RECORD, "annotations of an undeclared category", "Add it to 'categories'.")
OTHER_CLASS = Fault(
    FATAL,
    "objects of categories that are not among the classes",
    "Names must match exactly. Add them to the classes, or treat them as background with "
    f"{switch('--skip-other-classes')}.",
)
OTHER_CLASS_SKIPPED = Fault(NOTE, "categories that are not among the classes", "They are ignored.")

# Pictures
BAD_IMAGE = Fault(FATAL, "images without an id or a file_name", "Give each one both.")
IMAGE_CLASH = Fault(FATAL, "one image id names several pictures", "Give each its own id.")
IMAGE_REPEATED = Fault(NOTE, "images are listed more than once", "Each is used once.")
SAME_FILE = Fault(
    RECORD, "several images lead to one file", "Make each file_name a path below the image folder."
)
MISSING_PICTURE = Fault(RECORD, "pictures are missing", "Check the image folder, or add them.")
AMBIGUOUS_PICTURE = Fault(
    RECORD, "file names that fit several pictures", "Make each a path below the image folder."
)
PATH_REPAIRED = Fault(NOTE, "file names lead nowhere as written", "Each was found by its ending.")
NO_SIZE = Fault(NOTE, "images without a width or height", "The pictures' own are used.")
SIZE_MISMATCH = Fault(
    RECORD,
    "pictures of another size than the file states",
    "Use the pictures that were labelled, or correct 'width' and 'height'.",
)

# Annotations
BAD_ANNOTATION = Fault(FATAL, "annotations that are not JSON objects", "Export the file again.")
UNKNOWN_IMAGE = Fault(RECORD, "annotations of an undeclared image", "Add it to 'images'.")
IDS_RENUMBERED = Fault(NOTE, "annotation ids are missing, repeated or 0", "They are not relied on.")
TEXT_NUMBERS = Fault(NOTE, "numbers written as text", "They are read as numbers.")
NO_AREA = Fault(NOTE, "annotations without an area", "It is computed from the shape.")
NO_CROWD_FLAG = Fault(NOTE, "annotations without iscrowd", "They are ordinary objects.")
BAD_CROWD_FLAG = Fault(RECORD, "iscrowd is neither 0 nor 1", "Correct it.")
_CROWD_REMEDY = f"If they are ordinary objects, use {switch('--crowd-as-objects')}."
ALL_CROWD = Fault(FATAL, "iscrowd=1 on every annotation, so nothing would be learnt", _CROWD_REMEDY)
MUCH_CROWD = Fault(
    NOTE, "over a quarter of the annotations are ignored, as iscrowd=1", _CROWD_REMEDY
)
BAD_BOX = Fault(RECORD, "boxes that are not four finite numbers", "Write [x, y, width, height].")
BOX_FROM_MASK = Fault(NOTE, "annotations without a box", "It is taken from the mask.")
BOX_BACKWARDS = Fault(NOTE, "boxes of negative width or height", "Their corners are swapped.")
BOX_OUTSIDE = Fault(RECORD, "objects outside their picture", "Correct or remove them.")
BOX_MISFITS = Fault(
    RECORD,
    "boxes that do not fit their masks",
    f"If the masks are right, use {switch('--boxes-from-masks')}.",
)
CORNER_BOXES = Fault(
    FATAL, "the boxes look like [x1, y1, x2, y2]", "Convert them to [x, y, width, height]."
)
UNDER_A_PIXEL = Fault(NOTE, "objects under a pixel wide or high", "They are scored but not learnt.")
ALL_UNDER_A_PIXEL = Fault(
    FATAL,
    "nearly every object is under a pixel wide or high",
    "Give coordinates in pixels, not 0 to 1.",
)
NO_MASK = Fault(RECORD, "annotations whose mask is missing", "Draw it, or use `init boxes`.")
NO_MASKS_AT_ALL = Fault(FATAL, "no masks, only boxes", "Use `init boxes`, or export the polygons.")
BAD_MASK = Fault(RECORD, "malformed masks", "Export them again.")
POLYGON_RESHAPED = Fault(
    NOTE, "polygons that are not a list of flat rings", "They are read as such."
)
STRAY_RING = Fault(NOTE, "stray rings of fewer than 3 points", "Those rings are dropped.")
SHORT_POLYGON = Fault(
    NOTE, "annotations whose only polygon has fewer than 3 points", "Those objects are left out."
)
CROWD_CLASS = Fault(NOTE, "classes with only iscrowd=1 regions, which are ignored", _CROWD_REMEDY)
BOX_DOUBTFUL = Fault(NOTE, BOX_MISFITS.summary, f"The boxes are used. {BOX_MISFITS.remedy}")
BOX_ROTATED = Fault(NOTE, "boxes with a rotation attribute", "Their upright bounds are used.")
BOX_LEFT_OUT = Fault(NOTE, BOX_OUTSIDE.summary, "As they are so few, they are left out.")
BOX_OVERHANGS = Fault(
    NOTE, "boxes that lie mostly outside their picture", "They are used as they are; check them."
)
BOX_WILD = Fault(RECORD, "boxes that reach over ten pictures away", "Correct or remove them.")
WRONG_AREA = Fault(NOTE, "areas that cannot be their objects'", "They are computed from the shape.")
TWO_CORNERS = Fault(
    NOTE, "polygons of 2 points, which are their box's corners", "They are read as rectangles."
)
HOLE_CUT = Fault(NOTE, "polygons with a ring inside another", "By their `area`, it is a hole.")
HOLE_FILLED = Fault(
    NOTE,
    "polygons with a ring inside another, which COCO's format fills",
    "If it is a hole, export run-length masks.",
)

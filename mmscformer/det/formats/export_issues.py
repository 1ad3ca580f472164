"""Issues specific to YOLO, VOC and LabelMe exports. Those of all formats are in coco_issues.py."""

from ...data.validation import Issue, Severity

NOTE, RECORD, FATAL = Severity.NOTE, Severity.RECORD, Severity.FATAL

NO_SPLIT = Issue(FATAL, "a split has no labelled images", "Check the export's folders.")
IN_NO_SPLIT = Issue(NOTE, "files that belong to no split", "They are not used.")
LISTED_BUT_MISSING = Issue(
    RECORD, "files in a split's list are missing", "Add them, or take them off the list."
)
NO_IMAGE = Issue(RECORD, "label files whose image is missing", "Add it, or remove the file.")
SEVERAL_IMAGES = Issue(
    RECORD, "label files that match several images", "Put each beside its own image."
)
UNLABELLED = Issue(
    NOTE,
    "images without a label file",
    "They are not used. To train on one as background, save a label file without objects.",
)
EMPTY_BOX = Issue(NOTE, "boxes with zero width or height", "They are left out.")

# YOLO
BAD_YAML = Issue(FATAL, "not a YOLO data file", "It needs `train`, `val` and `names`.")
PATH_MOVED = Issue(
    NOTE, "paths that do not exist as written", "Each was found beside the YAML file."
)
PATH_MISSING = Issue(FATAL, "a split's images are missing", "Correct its path in the YAML file.")
SAME_SPLITS = Issue(NOTE, "`val` is the same as `train`", "Part of `train` is held out instead.")
WRONG_COUNT = Issue(NOTE, "`nc` disagrees with `names`", "The names are used.")
NO_NAMES = Issue(NOTE, "no file names the classes", "They are numbered; --classes names them.")
NAMES_DIFFER = Issue(FATAL, "files that name the classes differently", "Make them the same.")
BAD_ROW = Issue(
    RECORD,
    "lines that are not `class x y width height` or `class x1 y1 x2 y2 ...`",
    "Write numbers with a decimal point, separated by spaces, and without a confidence.",
)
NOT_FRACTIONS = Issue(
    RECORD, "coordinates that are not from 0 to 1", "Divide them by the image's width and height."
)
CLASS_OUT_OF_RANGE = Issue(RECORD, "class numbers that have no name", "Classes count from 0.")
EMPTY_FILE = Issue(NOTE, "images with an empty label file", "They have no objects.")
NO_LABEL_FILE = Issue(
    NOTE, "images with no label file", "They count as background; remove any that show objects."
)
STRAY_LABELS = Issue(NOTE, "label files without an image", "They are not used.")
REPEATED_ROW = Issue(NOTE, "lines that repeat another", "Each object counts once.")
POSE = Issue(NOTE, "the labels have keypoints", "Only their boxes are read.")

# Pascal VOC
BAD_XML = Issue(RECORD, "malformed XML files", "Export them again, as UTF-8.")
BAD_OBJECT = Issue(
    RECORD, "objects without a name, or without four numbers in their bndbox", "Correct them."
)
CVAT_XML = Issue(
    FATAL, "CVAT's own XML format, which is not Pascal VOC", "Export it as COCO, VOC or YOLO."
)
ZERO_BASED = Issue(NOTE, "corners are taken as written", "They run from 0 to the image's size.")
ONE_BASED = Issue(NOTE, "files of the original VOC database", "Their corners count from 1.")
DIFFICULT = Issue(NOTE, "objects marked difficult", "They are ignored in training and scoring.")

# LabelMe
BAD_JSON = Issue(RECORD, "malformed LabelMe files", "Save them again.")
BAD_SHAPE = Issue(RECORD, "malformed shapes", "Draw them again.")
NO_AREA_SHAPE = Issue(NOTE, "lines and points, which have no area", "They are left out.")

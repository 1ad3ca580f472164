"""What can be wrong with a YOLO, VOC or LabelMe export, beyond what can with any labels."""

from ...data.findings import Fault, Severity

NOTE, RECORD, FATAL = Severity.NOTE, Severity.RECORD, Severity.FATAL

NO_SPLIT = Fault(FATAL, "a split has no labelled pictures", "Check the export's folders.")
IN_NO_SPLIT = Fault(NOTE, "files that belong to no split", "They are not used.")
LISTED_BUT_MISSING = Fault(
    RECORD, "files that a split's list names are missing", "Add them, or take them off the list."
)
NO_PICTURE = Fault(RECORD, "label files whose picture is missing", "Add it, or remove the file.")
SEVERAL_PICTURES = Fault(
    RECORD, "label files that fit several pictures", "Put each beside its own picture."
)
UNLABELLED = Fault(
    NOTE,
    "pictures without a label file",
    "They are not used. To train on one as background, save a label file without objects.",
)
NO_EXTENT = Fault(NOTE, "boxes of no width or height", "They are left out.")

# YOLO
BAD_YAML = Fault(FATAL, "not a YOLO data file", "It needs `train`, `val` and `names`.")
PATH_MOVED = Fault(NOTE, "paths that lead nowhere as written", "Each was found beside the file.")
PATH_LOST = Fault(FATAL, "a split's pictures are missing", "Correct its path in the file.")
SAME_SPLITS = Fault(NOTE, "`val` is the same as `train`", "A share is held out in its place.")
WRONG_COUNT = Fault(NOTE, "`nc` disagrees with `names`", "The names are used.")
NO_NAMES = Fault(NOTE, "no file names the classes", "They are numbered; --classes names them.")
NAMES_DIFFER = Fault(FATAL, "files that name the classes differently", "Make them the same.")
BAD_ROW = Fault(
    RECORD,
    "lines that are not `class x y width height` or `class x1 y1 x2 y2 ...`",
    "Write numbers with a decimal point, between spaces, and without a confidence.",
)
NOT_FRACTIONS = Fault(
    RECORD, "coordinates that are not from 0 to 1", "Divide them by the picture's width and height."
)
BEYOND_NAMES = Fault(RECORD, "class numbers beyond the names", "Classes count from 0.")
EMPTY_FILE = Fault(NOTE, "pictures with an empty label file", "They have no objects.")
NO_LABEL_FILE = Fault(
    NOTE, "pictures with no label file", "They count as having no objects; remove any that do."
)
STRAY_LABELS = Fault(NOTE, "label files without a picture", "They are not used.")
REPEATED_ROW = Fault(NOTE, "lines that repeat another", "Each object counts once.")
POSE = Fault(NOTE, "the labels have keypoints", "Only their boxes are read.")

# Pascal VOC
BAD_XML = Fault(RECORD, "malformed XML files", "Export them again, as UTF-8.")
BAD_OBJECT = Fault(
    RECORD, "objects without a name, or without four numbers in their bndbox", "Correct them."
)
CVAT_XML = Fault(
    FATAL, "CVAT's own XML format, which is not Pascal VOC", "Export it as COCO, VOC or YOLO."
)
FROM_0 = Fault(NOTE, "corners are taken as written", "They run from 0 to the picture's size.")
FROM_1 = Fault(NOTE, "files of the original VOC database", "Their corners count from 1.")
DIFFICULT = Fault(NOTE, "objects marked difficult", "They are neither learnt nor scored.")

# LabelMe
BAD_JSON = Fault(RECORD, "malformed LabelMe files", "Save them again.")
BAD_SHAPE = Fault(RECORD, "malformed shapes", "Draw them again.")
NO_AREA_SHAPE = Fault(NOTE, "lines and points, which enclose nothing", "They are left out.")

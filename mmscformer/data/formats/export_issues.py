"""Issues specific to formats other than COCO. Those of all formats are in coco_issues.py."""

from ..validation import Issue, Severity

NOTE, RECORD, FATAL = Severity.NOTE, Severity.RECORD, Severity.FATAL

NO_SPLIT = Issue(FATAL, "a split has no labelled images", "Check the export's folders.")
UNLABELLED = Issue(
    NOTE,
    "images without a label file or entry",
    "They are not used. To train on one as background, save it as labelled, without objects.",
)
EMPTY_BOX = Issue(NOTE, "boxes with zero width or height", "They are left out.")
REPEATED = Issue(NOTE, "objects that repeat another", "Each object counts once.")

# YOLO
BAD_YAML = Issue(FATAL, "not a YOLO data file", "It needs `train`, `val` and `names`.")
PATH_MOVED = Issue(
    NOTE, "paths that do not exist as written", "Each was found beside the YAML file."
)
PATH_MISSING = Issue(FATAL, "a split's images are missing", "Correct its path in the YAML file.")
PATH_ELSEWHERE = Issue(
    NOTE, "paths that lead out of the YAML file's folder", "If this is a copy, correct `path`."
)
PATH_AMBIGUOUS = Issue(
    FATAL, "`path` fits several folders", "Write the full path in the YAML file."
)
NAMES_DO_NOT_MATCH = Issue(
    RECORD,
    "label files without an image, beside images without a label file",
    "Name each label file exactly as its image.",
)
POSE_OR_POLYGON = Issue(
    FATAL,
    "the lines could be polygons, or boxes with keypoints",
    "In data.yaml, write `task: segment` for polygons, or the `kpt_shape` for keypoints.",
)
SAME_SPLITS = Issue(NOTE, "`val` is the same as `train`", "Part of `train` is held out instead.")
WRONG_COUNT = Issue(NOTE, "`nc` disagrees with `names`", "The names are used.")
NO_NAMES = Issue(NOTE, "no file names the classes", "They are numbered; --classes names them.")
NAMES_DIFFER = Issue(
    FATAL, "files that name the classes differently", "Make them the same, or delete the stale one."
)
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
POSE = Issue(NOTE, "the labels have keypoints", "Only their boxes are read.")

# Pascal VOC
BAD_XML = Issue(RECORD, "malformed XML files", "Export them again, as UTF-8.")
BAD_OBJECT = Issue(
    RECORD, "objects without a name, or without four numbers in their bndbox", "Correct them."
)
ZERO_BASED = Issue(NOTE, "corners are taken as written", "They run from 0 to the image's size.")
ONE_BASED = Issue(NOTE, "files of the original VOC database", "Their corners count from 1.")
DIFFICULT = Issue(NOTE, "objects marked difficult", "They are ignored in training and scoring.")

# LabelMe
BAD_JSON = Issue(RECORD, "malformed JSON files", "Save them again.")
BAD_SHAPE = Issue(RECORD, "malformed shapes", "Draw them again.")
NO_AREA_SHAPE = Issue(NOTE, "lines and points, which have no area", "They are left out.")

# CVAT, Label Studio and CSV
LABELLED_TWICE = Issue(FATAL, "two files label the same image")
CVAT_TRACKS = Issue(FATAL, "CVAT's XML for video", 'Export it as "CVAT for images" or COCO.')
BRUSH_MASKS = Issue(RECORD, "Label Studio's brush masks", 'Export them as "Brush labels to COCO".')
UNREAD_RESULT = Issue(
    RECORD,
    "results of a type that we do not read",
    "Their objects would be learnt as background. Draw them as rectangles or polygons.",
)
UNCLEAR_IMAGE = Issue(
    RECORD,
    "tasks with several images, whose results do not say which they are on",
    "Give each Image tag the name of its key in the task's data.",
)
SEVERAL_ANNOTATIONS = Issue(
    NOTE,
    "images that were annotated several times",
    "The ground truth is used, or else the last annotation.",
)
IN_SEVERAL_SPLITS = Issue(
    NOTE, "images that are in several splits", "Each is used in one, and training comes first."
)

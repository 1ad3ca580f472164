"""Reads and checks a detector's labels: COCO, YOLO, Pascal VOC and LabelMe.

Labels flow through ``reader.read_coco``, which takes a ``CocoSource`` (the files and options):

1. They are loaded as COCO records. A COCO file is parsed as it is. Any other export is converted
   in memory by its ``Format`` class, in ``yolo.py``, ``voc.py`` or ``labelme.py``.
2. All formats then get the same checks and repairs: categories in ``coco.py``, image files in
   ``images.py``, and boxes and masks in ``annotations.py``.
3. The result is a list of ``LabelledImage``s, and an ``IssueLog`` of what was repaired or is wrong.

To add a format, write a class that follows ``records.Format`` (``voc.py`` is a short example), and
define its errors in ``export_issues.py``. Add it to ``_READERS``, ``FORMAT_NAMES`` and
``_DETECTORS`` in ``registry.py``, and to the choices of ``--format`` in ``cli/configs.py``. Then
give it cases in tests/det/test_exports.py and a section in docs/data.md.
"""

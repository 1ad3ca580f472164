"""Reads and checks labelled objects: COCO, YOLO, Pascal VOC, LabelMe, CVAT, Label Studio and CSV.

Labels flow through ``reader.read_coco``, which takes a ``DatasetSource`` (the files and options):

1. They are loaded as COCO records. A COCO file is parsed as it is. Any other format is converted
   in memory by a subclass of ``export.Export``.
2. All formats then get the same checks and repairs: categories in ``coco.py``, image files in
   ``images.py``, and boxes and masks in ``annotations.py``.
3. The result is a list of ``LabelledImage``s, and an ``IssueLog`` of what was repaired or is wrong.

To add a format, subclass ``FilePerImage`` (as ``voc.py`` does) or ``FilePerSplit`` (as ``cvat.py``
does), and add the class to ``READERS`` in ``registry.py``. The base classes find the images and the
splits. A format that ``predict --save-labels`` writes also has a ``writing.Writer`` in its file.
Put its issues in ``export_issues.py``, and take it out of the registry's ``_OTHER_FORMATS``.
Then give it cases in tests/det/test_exports.py, and a section in docs/data.md.
"""

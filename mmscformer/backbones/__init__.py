"""The networks, and the registered classes that adapt them to OpenMMLab.

``scformer.py`` and ``iformer.py`` import only PyTorch. So does this file, for hubconf.py's sake.
"""

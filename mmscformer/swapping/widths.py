"""Gives the widths of the new backbone's maps to whatever reads them."""

from collections.abc import Sequence

from torch import Tensor

from .settings import Settings, as_list, dicts_in, type_of
from .trunk import Probe, Trunk


def fit_widths(
    trunk: Trunk, probe: Probe, old_model: Settings, old_maps: Sequence[Tensor], new: list[int]
) -> list[str]:
    """Change ``trunk.model``, which already has the new backbone. Return the parts changed."""
    old, model, changed = [each.shape[1] for each in old_maps], trunk.model, []
    necks = as_list(model.get("neck"))
    if wrapper := trunk.wrapper:
        _fit_wrapper(wrapper, old, new)
        changed.append(type_of(wrapper))
        old_maps = probe.run([old_model["backbone"]])
        old, new = _widths(old_maps), _widths(probe.run([model["backbone"]]))
    if necks:
        if _fit_reader(necks[0], old, new):
            changed.append("neck")
        if type_of(necks[0]) == "SSDNeck":  # It returns its input, and then maps of its own.
            old = list(necks[0]["out_channels"])
            new = [*new, *old[len(new) :]]
            necks[0]["out_channels"] = type(necks[0]["in_channels"])(new)
        elif type_of(necks[0]) == "JPU":  # It returns all but its last input, and one new map.
            old = _widths(probe.run(as_list(old_model["neck"]), old_maps))
            new = _widths(probe.run([model["backbone"], *necks]))
        elif type_of(necks[0]) != "GlobalAveragePooling":  # Other necks have widths of their own.
            return changed
    for name in [name for name in model if name.endswith("head")]:
        changed += {name for head in as_list(model[name]) if _fit_head(head, old, new)}
    return changed


def _widths(maps: Sequence[Tensor]) -> list[int]:
    return [each.shape[1] for each in maps]


def _fit_wrapper(wrapper: Settings, old: list[int], new: list[int]) -> None:
    if type_of(wrapper) == "BiSeNetV1":
        wrapper["context_channels"] = tuple(new[1:])
        # Its fusion takes the spatial path's map and the stride-8 one to be as wide as the next.
        spatial = wrapper.get("spatial_channels", (64, 64, 64, 128))
        wrapper["spatial_channels"] = (*spatial[:-1], new[2] - new[1])
    else:
        wrapper["last_in_channels"] = (new[-1], new[-2])
        wrapper["ffm_cfg"]["in_channels"] += new[-3] - old[-3]


def _fit_head(head: Settings, old: list[int], new: list[int]) -> bool:
    """A head that reads no map itself, such as K-Net's or an RoI head, holds parts that do."""
    if "in_channels" in head:
        return _fit_reader(head, old, new)
    is_changed = False
    for path, part in dicts_in(head, ""):
        if path.endswith("roi_extractor") and part.get("out_channels") == old[-1] != new[-1]:
            part["out_channels"], is_changed = new[-1], True
        elif "in_index" in part or path.endswith((".bbox_head", ".mask_head")):
            is_changed |= _fit_reader(part, old, new)
    return is_changed


def _fit_reader(part: Settings, old: list[int], new: list[int]) -> bool:
    before, given = dict(part), part.get("in_channels")
    if isinstance(given, int):
        index = part.get("in_index", -1)
        if given == old[index]:
            part["in_channels"] = new[index]
            if part.get("num_convs") == 0:  # Such an FCNHead classifies its input as it is.
                part["channels"] = new[index]
    elif given:
        forward = list(range(len(old)))
        orders = [part["in_index"]] if "in_index" in part else [forward, forward[::-1]]
        for order in orders:  # YOLOv3's neck lists the deepest map first.
            if list(given) == [old[i] for i in order]:
                part["in_channels"] = type(given)(new[i] for i in order)
                break
    if part.get("c1_in_channels"):  # DeepLabV3+ also reads the first map.
        part["c1_in_channels"] = new[0]
    return part != before

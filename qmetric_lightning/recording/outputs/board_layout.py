"""The layout of TensorBoard's Custom Scalars tab."""

import re
from typing import Any

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.record import Record

_LOGGER_PREFIX = "(.*-)?"
_ANY_LOSS = "(?!.*-final/).*[Ll]oss.*"


def layout_summary(report: Record, name: str) -> Any:
    """The loss, the score and the gradients; below them, closed, all other metrics.

    TensorBoard joins the layouts of a folder's runs by their titles.
    """
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
    from torch.utils.tensorboard.summary import custom_scalars

    first = {"Loss": _ANY_LOSS}
    named = (report.settings.get("train_loss"), report.settings.get("val_loss"))
    for key in (*named, report.run and report.run.score_key):
        if isinstance(key, str) and not re.match(_ANY_LOSS, key):
            first[key] = f"{_LOGGER_PREFIX}{re.escape(key)}(_epoch|/dataloader_idx_.*)?$"
    groups = {"Loss, score and gradients": first}
    for info in CATALOG.values():
        tag = f"{_LOGGER_PREFIX}{re.escape(name)}/{info.key}(_at_least|_at_most)?(/.*)?$"
        if report.layers and info.group != "Comparison":
            charts = first if info.key == "qgn" else groups.setdefault(info.group, {})
            charts[f"{info.acronym}: {info.name}"] = tag
    # torch's summary, with a layout of our own in it, because torch cannot close a group.
    summary, layout = custom_scalars({}), Layout()
    for title, charts in groups.items():
        category = layout.category.add(title=title, closed=charts is not first)
        for heading, tag in charts.items():
            category.chart.add(title=heading).multiline.tag.append(tag)
    summary.value[0].tensor.string_val[0] = layout.SerializeToString()
    return summary

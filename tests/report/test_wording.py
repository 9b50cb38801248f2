import numpy as np
import pytest

from lightmeta.report.figures.generalisation import return_by_task
from lightmeta.report.tables import with_interval
from lightmeta.report.verdict import Verdict


@pytest.mark.parametrize(
    ("unit", "text"),
    [
        (1e-7, "−5.76e-07 (−7.80e-07 to 3.70e-07)"),
        (1e-3, "−0.00576 (−0.00780 to 0.00370)"),
        (100, "−576.00 (−780.00 to 370.00)"),
        (1e9, "−5.76e+09 (−7.80e+09 to 3.70e+09)"),
    ],
)
def test_a_return_of_any_size_keeps_three_digits(unit, text):
    row = {"mean": -5.76 * unit, "mean_low": -7.8 * unit, "mean_high": 3.7 * unit}
    assert with_interval(row, "mean") == text


def test_a_verdict_has_no_zeros_to_count():
    gains = np.array([[1e-8], [3e-8]])
    assert "earned 2.00e-08 more" in Verdict.of(gains, 0 * gains, gains, sampled=False).sentence()


def test_a_long_name_stays_inside_its_figure():
    tasks = [{"the_coefficient_of_friction_between_the_belt_and_the_second_roller": x} for x in (1, 2, 3)]
    figure = return_by_task(tasks, np.arange(3.0).reshape(3, 1), tasks)
    figure.draw_without_rendering()
    box = figure.axes[0].xaxis.label.get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1

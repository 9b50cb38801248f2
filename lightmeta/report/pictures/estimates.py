"""Pictures of a test's traces."""

from lightmeta.methods import Method
from lightmeta.report.figures import estimates
from lightmeta.report.pictures.sample import Figures, Sample, picture_of


@picture_of(Method)
def estimates_and_recovery(method: Method, sample: Sample) -> Figures:
    if (traces := sample.traces) is None:
        return
    if traces.mean:
        yield "task_estimate", estimates.estimate_against_truth(traces)
        yield "estimate_error", estimates.error_over_time(traces)
    if traces.changed.any():
        yield "recovery", estimates.recovery(traces)

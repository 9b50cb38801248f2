"""What to show of a trained method. Each module registers its pictures for the classes that they suit."""

from lightmeta.report.pictures import beliefs, estimates, goals, returns  # noqa: F401
from lightmeta.report.pictures.sample import PICTURES, Figures, Sample


def draw(sample: Sample) -> Figures:
    """Each picture of the method's class and of its bases, under its name."""
    for cls in reversed(type(sample.method).__mro__):
        for picture in PICTURES.get(cls, ()):
            yield from picture(sample.method, sample)

"""The machinery behind ``Method``: graph capture, ranks, random state and bookkeeping. Not public."""

import warnings

# Lightning trips this deprecation in torch on every fit, and nobody else can act on it.
warnings.filterwarnings("ignore", message=".*LeafSpec.*is deprecated")

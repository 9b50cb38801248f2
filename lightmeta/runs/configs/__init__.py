"""From config files, flags and mappings to the checked settings of a run."""

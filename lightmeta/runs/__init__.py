"""Runs, from their configs to their results. The command line and ``lightmeta.fit`` both come here."""

"""The MuJoCo families, on Gymnasium's models."""

"""What is kept on disk, and how a checkpoint's objects are built again."""

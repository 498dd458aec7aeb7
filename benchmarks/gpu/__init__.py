"""The GPU check. It downloads nothing, and each of its parts can run alone."""
